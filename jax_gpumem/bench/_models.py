"""Races each example model under `accelerate` against its plain, tuned and PyTorch versions."""

import contextlib
import dataclasses
import os
import statistics
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from typing import Any
from unittest import mock

import jax
import numpy as np

import jax_gpumem as gm
from jax_gpumem._cases.benchmark import NotApplicable
from jax_gpumem._cuda import compiler
from jax_gpumem._options import Implementation
from jax_gpumem._timing import Pace, time_in_turns
from jax_gpumem.bench._measure import OURS, WrongResult, reason_for
from jax_gpumem.bench._model_contenders import (
    JaxRun,
    Program,
    Run,
    TorchRun,
    compile_step,
    example,
)

MODELS = "models"
PLAIN, TUNED, TORCH = "xla", "tuned", "torch"
TITLES = {OURS: "ours", PLAIN: "Plain", TUNED: "Tuned", TORCH: "PyTorch"}
_STEPS = 100
# Of the plain run's loss, at any step. Rounding differs, and training amplifies that.
_LOSS_TOLERANCE = 0.05
# A step can take as long as another family's whole window.
_WINDOW_FACTOR = 4
_WARM_UP_WINDOWS = 2


@dataclasses.dataclass(frozen=True)
class ModelRow:
    """Its mappings are by contender."""

    name: str
    peers: tuple[str, ...]
    """Those that the ratio is against, whether or not they ran."""
    windows: dict[str, list[float]]
    """Seconds per step."""
    losses: dict[str, list[float]]
    peak_bytes: dict[str, int]
    compile_seconds: dict[str, float]
    excluded: dict[str, str]
    """The peers that are missing, failed or were wrong, with the reason."""
    torch_attention: str | None

    def seconds(self, contender: str) -> float:
        return statistics.fmean(self.windows[contender])

    def loss_gap(self, contender: str) -> float:
        return _largest_gap(self.losses[contender], self.losses[PLAIN])

    @property
    def fastest_peer(self) -> str | None:
        return min((x for x in self.peers if x in self.windows), key=self.seconds, default=None)

    @property
    def ratio(self) -> float | None:
        """None if no peer ran, because Plain's time in its place would flatter us."""
        return self.seconds(self.fastest_peer) / self.seconds(OURS) if self.fastest_peer else None

    @property
    def plain_ratio(self) -> float:
        return self.seconds(PLAIN) / self.seconds(OURS)


def workloads() -> Mapping[str, Any]:
    return example("steps").FULL_SIZE


def compile_cold(workload: Any, implementation: Implementation | None) -> dict[str, Program]:
    """Ours and Plain. Their compile times count, so nothing else may run meanwhile."""
    programs = {}
    # Ours is first, and so pays for the autotuning that XLA then remembers for both.
    for contender, step in (OURS, gm.accelerate(workload.step)), (PLAIN, workload.step):
        with _cold_caches(), gm.options(implementation=implementation):
            programs[contender] = compile_step(step, workload)
    return programs


class Race:
    """A model's contenders. What `compile_cold` leaves for JAX to compile is given to `pool`."""

    def __init__(
        self, workload: Any, cold: Mapping[str, Program], peers: Sequence[str], pool: Executor
    ) -> None:
        self._workload, self._cold = workload, cold
        self._peers = (PLAIN,) if workload.model is None else (TUNED, TORCH)
        self._entrants = [x for x in self._peers if x in peers and x not in cold]
        self._key, *self._batch_keys = jax.random.split(jax.random.key(0), 1 + _STEPS)
        self._draw = self._compile_later(workload.batch, pool)
        self._initial_state = self._compile_later(workload.initial_state, pool)
        if TUNED in self._entrants:
            tuned = example("tuned").version_of(workload)
            self._tuned_state = self._compile_later(tuned.initial_state, pool)
            self._tuned = pool.submit(compile_step, tuned.step, tuned)

    def _compile_later(self, of_key: Callable[..., Any], pool: Executor) -> Future[Any]:
        return pool.submit(lambda: jax.jit(of_key).lower(self._key).compile())

    def _start(self, contender: str) -> Run:
        batches = map(self._draw.result(), self._batch_keys)
        if contender == TUNED:
            return JaxRun(self._tuned.result(), self._tuned_state.result()(self._key), batches)
        state = self._initial_state.result()(self._key)
        if contender == TORCH:
            return TorchRun(self._workload.model, state[0], batches)
        return JaxRun(self._cold[contender], state, batches)

    def measure(self, name: str, rounds: int, window_seconds: float) -> ModelRow:
        """Raises `WrongResult` if our losses part from Plain's."""
        runs = {x: self._start(x) for x in (OURS, PLAIN)}
        _check(name, runs[OURS], runs[PLAIN])
        excluded = {}
        for peer in self._entrants:
            try:
                _check(name, run := self._start(peer), runs[PLAIN])
                runs[peer] = run
            except Exception as error:  # Another library's failure should not cost the whole run.
                excluded[peer] = reason_for(error)
                if not isinstance(error, ModuleNotFoundError | NotApplicable | WrongResult):
                    traceback.print_exception(error)  # A compiler's first line seldom says enough.

        window = _WINDOW_FACTOR * window_seconds
        pace = Pace(_WARM_UP_WINDOWS * window, window)
        return ModelRow(
            name,
            self._peers,
            windows=time_in_turns({x: run.repeat for x, run in runs.items()}, rounds, pace),
            losses={x: run.losses for x, run in runs.items()},
            peak_bytes={x: run.peak_bytes for x, run in runs.items()},
            compile_seconds={x: run.compile_seconds for x, run in runs.items()},
            excluded=excluded,
            torch_attention=getattr(runs.get(TORCH), "attention", None),
        )


def _check(name: str, run: Run, plain: Run) -> None:
    if not (gap := _largest_gap(run.losses, plain.losses)) <= _LOSS_TOLERANCE:
        raise WrongResult(f"{name}: a loss is off by {gap:.1%}; the limit is {_LOSS_TOLERANCE:.0%}")


@contextlib.contextmanager
def _cold_caches() -> Iterator[None]:
    jax.clear_caches()
    compiler.forget_loaded_kernels()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, JAX_GPUMEM_CACHE_DIR=folder),
    ):
        yield


def _largest_gap(losses: Sequence[float], plain: Sequence[float]) -> float:
    return float(np.abs(np.divide(losses, plain) - 1).max())
