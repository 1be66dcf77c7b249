"""A model's step as each contender runs it, on a state of its own."""

import dataclasses
import gc
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import jax

from jax_gpumem._cases.benchmark import NotApplicable

_PACKAGE = "_jax_gpumem_example_models"


def example(module: str) -> ModuleType:
    """Imports a module of examples/models, from the installed copy or else the checkout."""
    folder = Path(__file__).resolve().with_name("_example_models")
    if not folder.is_dir():
        folder = folder.parents[2] / "examples" / "models"
    spec: Any = importlib.util.spec_from_file_location(_PACKAGE, folder / "__init__.py")
    sys.modules.setdefault(_PACKAGE, importlib.util.module_from_spec(spec))
    return importlib.import_module(f"{_PACKAGE}.{module}")


class Run(Protocol):
    """A contender that has taken a step on each batch."""

    losses: list[float]
    peak_bytes: int
    compile_seconds: float

    def repeat(self, times: int) -> None:
        """Takes more steps on the last batch, and waits for the device."""


@dataclasses.dataclass(frozen=True)
class Program:
    step: jax.stages.Compiled
    compile_seconds: float


def compile_step(step: Callable[..., Any], workload: Any) -> Program:
    key = jax.eval_shape(jax.random.key, 0)
    like = jax.eval_shape(workload.initial_state, key), jax.eval_shape(workload.batch, key)
    start = time.perf_counter()
    compiled = jax.jit(step, donate_argnums=0).lower(*like).compile()
    return Program(compiled, time.perf_counter() - start)


class JaxRun:
    losses: list[float]

    def __init__(self, program: Program, state: Any, batches: Iterator[Any]) -> None:
        self._program, self._state, self.losses = program.step, state, []
        for batch in batches:
            self._batch = batch
            self.losses.append(float(self._step()))
        self.compile_seconds = program.compile_seconds
        # XLA allocates all of these before a step begins.
        sizes: Any = program.step.memory_analysis()
        results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        self.peak_bytes = sizes.argument_size_in_bytes + results + sizes.temp_size_in_bytes

    def _step(self) -> jax.Array:
        self._state, loss = self._program(self._state, self._batch)
        return loss

    def repeat(self, times: int) -> None:
        for _ in range(times):
            self._step()
        jax.block_until_ready(self._state)


class TorchRun:
    """PyTorch's run, in the quarter of the card's memory that JAX does not preallocate."""

    def __init__(self, model: Any, variables: Any, batches: Iterator[Any]) -> None:
        import torch

        if jax.default_backend() != "gpu" or not torch.cuda.is_available():
            raise NotApplicable("it needs a GPU that both JAX and PyTorch can use")
        steps, graphs = example("pytorch.steps"), example("pytorch.graphs")

        def tensors(batch: Any) -> list[Any]:
            return [torch.from_dlpack(x) for x in jax.tree.leaves(batch)]

        gc.collect()  # Cycles hold on to the last model's tensors.
        torch.cuda.empty_cache()
        start, first = time.perf_counter(), tensors(next(batches))
        self.attention, attend = steps.fastest_attention(model, first[0])
        others_bytes = torch.cuda.memory_allocated()
        step = steps.step_of(model, jax.tree.map(torch.from_dlpack, variables), attend)
        inputs = [x.clone() for x in first]
        self._graph = graphs.Graph(lambda: step(*inputs))
        self.compile_seconds = time.perf_counter() - start
        self.peak_bytes = self._graph.peak_bytes - others_bytes

        self.losses = [float(self._graph.first_result)]
        for batch in batches:
            for place, values in zip(inputs, tensors(batch), strict=True):
                place.copy_(values)
            self.repeat(1)
            self.losses.append(float(self._graph.result))

    def repeat(self, times: int) -> None:
        self._graph.repeat(times)
