"""Compiles all that JAX runs for the example models."""

import contextlib
import dataclasses
import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any
from unittest import mock

import jax

import jax_gpumem as gm
from jax_gpumem._cuda import compiler
from jax_gpumem._options import Implementation
from jax_gpumem.bench._examples import example
from jax_gpumem.bench._measure import OURS

PLAIN, TUNED = "xla", "tuned"
BATCH, STATE, TUNED_STATE = "batch", "state", "tuned state"


@dataclasses.dataclass(frozen=True)
class Program:
    run: jax.stages.Compiled
    compile_seconds: float

    @property
    def peak_bytes(self) -> int:
        """XLA allocates all of these before the program begins."""
        sizes: Any = self.run.memory_analysis()
        results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return int(sizes.argument_size_in_bytes + results + sizes.temp_size_in_bytes)


class ModelPrograms:
    """Each contender's step, and the programs that make a state and a batch from a random key."""

    def __init__(
        self, workload: Any, contenders: Sequence[str], implementation: Implementation | None
    ) -> None:
        self._implementation = implementation
        self._futures: dict[str, Future[Program]] = {}
        step_of = functools.partial(self._compile_step, workload)
        self._jobs = {OURS: lambda: step_of(gm.accelerate(workload.step))}
        if PLAIN in contenders:
            self._jobs[PLAIN] = lambda: step_of(workload.step)
        if TUNED in contenders:
            tuned = example("tuned").version_of(workload)
            self._jobs[TUNED] = lambda: self._compile_step(tuned, tuned.step)
            if tuned.initial_state is not workload.initial_state:
                self._jobs[TUNED_STATE] = lambda: _compile_draw(tuned.initial_state)
        self._jobs[STATE] = lambda: _compile_draw(workload.initial_state)
        self._jobs[BATCH] = lambda: _compile_draw(workload.batch)

    def __getitem__(self, name: str) -> Program:
        """Raises whatever compiling it raised."""
        return self._futures[name].result()

    def state_for(self, contender: str) -> str:
        """The name of the program that makes its state. Tuned's may be padded."""
        return TUNED_STATE if contender == TUNED and TUNED_STATE in self._jobs else STATE

    def compile_cold(self, pool: Executor) -> None:
        """Compiles ours and Plain in turn. Their times count, so the pool must be idle."""
        # Ours is first, and so pays for the autotuning that XLA then remembers for both.
        for name in (x for x in (OURS, PLAIN) if x in self._jobs):
            with _cold_caches():
                self._futures[name] = pool.submit(self._jobs[name])
                if (error := self._futures[name].exception()) and name == OURS:
                    raise error

    def start_the_rest(self, pool: Executor) -> None:
        self._futures |= {
            x: pool.submit(y) for x, y in self._jobs.items() if x not in self._futures
        }

    def retry_alone(self, pool: Executor) -> None:
        """XLA autotunes on the card, so programs that compile together can crowd each other out."""
        for name, job in self._jobs.items():
            if "RESOURCE_EXHAUSTED" in str(self._futures[name].exception()):
                self._futures[name] = pool.submit(job)
                self._futures[name].exception()

    def _compile_step(self, workload: Any, step: Callable[..., Any]) -> Program:
        like = workload.argument_types()
        with gm.options(implementation=self._implementation):
            return _compile(jax.jit(step, donate_argnums=0), *like)


def _compile_draw(of_key: Callable[[jax.Array], Any]) -> Program:
    return _compile(jax.jit(of_key), jax.eval_shape(jax.random.key, 0))


def _compile(function: Any, *like: Any) -> Program:
    start = time.perf_counter()
    compiled = function.lower(*like).compile()
    return Program(compiled, time.perf_counter() - start)


@contextlib.contextmanager
def _cold_caches() -> Iterator[None]:
    jax.clear_caches()
    compiler.forget_loaded_kernels()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, JAX_GPUMEM_CACHE_DIR=folder),
    ):
        yield
