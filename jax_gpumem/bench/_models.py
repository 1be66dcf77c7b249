"""Runs a step of each example model with and without `accelerate`."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import jax_gpumem as gm
from jax_gpumem._cuda import compiler
from jax_gpumem._options import Implementation
from jax_gpumem._timing import Pace, time_in_turns
from jax_gpumem.bench._measure import OURS, WrongResult

MODELS = "models"
_PACKAGE = "_jax_gpumem_example_models"
_STEPS = 100
# Of the plain run's loss, at any step. Rounding differs, and training amplifies that.
_LOSS_TOLERANCE = 0.05
# A step can take as long as another family's whole window.
_WINDOW_FACTOR = 4
_WARM_UP_WINDOWS = 2


@dataclasses.dataclass(frozen=True)
class ModelRow:
    """Each of its mappings has "ours" and "xla"."""

    name: str
    windows: dict[str, list[float]]
    """Seconds per step."""
    losses: dict[str, list[float]]
    peak_bytes: dict[str, int]
    compile_seconds: dict[str, float]

    def seconds(self, contender: str) -> float:
        return statistics.fmean(self.windows[contender])

    @property
    def ratio(self) -> float:
        return self.seconds("xla") / self.seconds(OURS)

    @property
    def loss_gap(self) -> float:
        return _largest_gap(self.losses)


def workloads() -> Mapping[str, Any]:
    """From the copy of examples/models that is installed, or else from the checkout."""
    folder = Path(__file__).resolve().with_name("_example_models")
    if not folder.is_dir():
        folder = folder.parents[2] / "examples" / "models"
    spec: Any = importlib.util.spec_from_file_location(_PACKAGE, folder / "__init__.py")
    sys.modules.setdefault(_PACKAGE, importlib.util.module_from_spec(spec))
    return importlib.import_module(f"{_PACKAGE}.steps").FULL_SIZE


def measure(
    name: str,
    workload: Any,
    implementation: Implementation | None,
    rounds: int,
    window_seconds: float,
) -> ModelRow:
    """Raises `WrongResult` if the losses part."""
    initial_state, draw = jax.jit(workload.initial_state), jax.jit(workload.batch)
    key, *batch_keys = jax.random.split(jax.random.key(0), 1 + _STEPS)
    like = jax.eval_shape(initial_state, key), jax.eval_shape(draw, key)
    programs, compile_seconds = {}, {}
    # Ours is first, and so pays for the autotuning that XLA then remembers for both.
    for contender, step in (OURS, gm.accelerate(workload.step)), ("xla", workload.step):
        with _cold_caches(), gm.options(implementation=implementation):
            start = time.perf_counter()
            programs[contender] = jax.jit(step, donate_argnums=0).lower(*like).compile()
            compile_seconds[contender] = time.perf_counter() - start

    runs = {x: _Run(program, initial_state(key)) for x, program in programs.items()}
    losses = {x: [run.step(draw(key)) for key in batch_keys] for x, run in runs.items()}
    losses = jax.tree.map(float, losses)
    if not (gap := _largest_gap(losses)) <= _LOSS_TOLERANCE:
        raise WrongResult(f"{name}: a loss is off by {gap:.1%}; the limit is {_LOSS_TOLERANCE:.0%}")

    batch, window = draw(key), _WINDOW_FACTOR * window_seconds
    timed = {x: functools.partial(run.repeat, batch) for x, run in runs.items()}
    windows = time_in_turns(timed, rounds, Pace(_WARM_UP_WINDOWS * window, window))
    peak_bytes = {x: _peak_bytes(program) for x, program in programs.items()}
    return ModelRow(name, windows, losses, peak_bytes, compile_seconds)


@dataclasses.dataclass
class _Run:
    program: jax.stages.Compiled
    state: Any

    def step(self, batch: Any) -> jax.Array:
        self.state, loss = self.program(self.state, batch)
        return loss

    def repeat(self, batch: Any, times: int) -> None:
        for _ in range(times):
            self.step(batch)
        jax.block_until_ready(self.state)


@contextlib.contextmanager
def _cold_caches() -> Iterator[None]:
    jax.clear_caches()
    compiler.forget_loaded_kernels()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, JAX_GPUMEM_CACHE_DIR=folder),
    ):
        yield


def _peak_bytes(program: jax.stages.Compiled) -> int:
    """XLA allocates all of these before a step begins."""
    sizes: Any = program.memory_analysis()
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + results + sizes.temp_size_in_bytes


def _largest_gap(losses: Mapping[str, Sequence[float]]) -> float:
    return float(np.abs(np.divide(losses[OURS], losses["xla"]) - 1).max())
