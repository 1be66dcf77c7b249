"""Compiles, checks and times candidates for one use of an op."""

import concurrent.futures
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_gpumem import _timing
from jax_gpumem._autotune import compiling, measure
from jax_gpumem._core.request import Config
from jax_gpumem._core.search_space import SearchSpace
from jax_gpumem._options import Implementation

Operands = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class TuningCandidate:
    implementation: Implementation
    config: Config = None


XLA = TuningCandidate("xla")


class Trial:
    def __init__(self, space: SearchSpace, report: Callable[[str], None]) -> None:
        self._space, self._report = space, report
        self._programs: dict[TuningCandidate, jax.stages.Compiled] = {}
        self._tried: set[TuningCandidate] = set()
        self._seeds = itertools.count()
        self._draw_integers = jax.jit(self._integers_and_their_result)
        *read, written = (x.size * x.dtype.itemsize for x in (*space.operands, space.result))
        count = _timing.input_sets(space.flops, sum(read), written)
        draw = jax.jit(functools.partial(self._operands, _timing.normal))
        self._inputs = [draw(next(self._seeds)) for _ in range(min(count, measure.MAX_INPUT_SETS))]

    def admit(self, candidates: Iterable[TuningCandidate]) -> list[TuningCandidate]:
        """Returns the candidates that compile and give the right values, and warns of the rest."""
        candidates = list(dict.fromkeys(candidates))
        new = [x for x in candidates if x not in self._tried]
        self._tried.update(new)
        with compiling.in_parallel(self._compile, new) as futures:
            for done, (candidate, future) in enumerate(zip(new, futures, strict=True)):
                self._report(f"compiling and checking {done + 1} of {len(new)}")
                self._check(candidate, future)
        return [x for x in candidates if x in self._programs]

    def microseconds(
        self, candidates: Sequence[TuningCandidate], rounds: int, pace: _timing.Pace
    ) -> dict[TuningCandidate, float]:
        self._report(f"timing {len(candidates)} candidates")
        programs = {x: self._programs[x] for x in candidates}
        return measure.microseconds(programs, self._inputs, rounds, pace)

    def _compile(self, candidate: TuningCandidate) -> jax.stages.Compiled:
        """One program is both checked and timed, which halves the compiling."""
        op = functools.partial(self._space.run, candidate.implementation, candidate.config)
        return measure.on_every_set(op, self._inputs)

    def _check(
        self, candidate: TuningCandidate, future: concurrent.futures.Future[jax.stages.Compiled]
    ) -> None:
        if candidate == XLA:
            self._programs[XLA] = future.result()
            return
        # New values each time: a kernel that wrote nothing could inherit the last one's result.
        operands, exact = self._draw_integers(next(self._seeds))
        try:
            program = future.result()
            result, _ = program([operands, *self._inputs[1:]])
            wrong = int(jnp.count_nonzero(result != exact))
            fault = f"{wrong} of its {exact.size} elements are wrong" if wrong else None
        except Exception as error:  # One candidate's failure should not cost the others.
            fault = f"{type(error).__name__}: {error}"
        if fault is None:
            self._programs[candidate] = program
            return
        warnings.warn(
            f'autotune rejected implementation="{candidate.implementation}" with'
            f" {candidate.config} for {self._space.key}: {fault}",
            stacklevel=1,
        )

    def _operands(self, draw: Callable[..., jax.Array], seed: int) -> Operands:
        types = self._space.operands
        keys = jax.random.split(jax.random.key(seed), len(types))
        return tuple(draw(key, x.shape, x.dtype) for key, x in zip(keys, types, strict=True))

    def _integers_and_their_result(self, seed: int) -> tuple[Operands, jax.Array]:
        """Small integers sum exactly in any order, so every element can be compared."""

        def integers(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
            least = 0 if jnp.issubdtype(dtype, jnp.unsignedinteger) else -3
            return jax.random.randint(key, shape, least, 4, jnp.int32).astype(dtype)

        operands = self._operands(integers, seed)
        return operands, self._space.exact(*operands)
