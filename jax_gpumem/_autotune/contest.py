"""Compiles, checks and times a user's function with each of its configs."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jax_gpumem._autotune import compiling, measure
from jax_gpumem._autotune.agreement import disagreement
from jax_gpumem._autotune.arguments import Arguments, spelling
from jax_gpumem._core.poison import poisoned_results

Constants = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Timing:
    """One config's time, or else why it was dropped."""

    config: Constants
    microseconds: float | None
    fault: str | None

    def __str__(self) -> str:
        if self.fault is None:
            return f"{self.microseconds:9.1f} us  {spelt(self.config)}"
        return f"{'dropped':>12}  {spelt(self.config)}: {self.fault.splitlines()[0]}"


class Timings(list[Timing]):
    def __str__(self) -> str:
        return "\n".join(map(str, self))


def spelt(config: Constants) -> str:
    return ", ".join(f"{name}={spelling(value)}" for name, value in sorted(config.items()))


@dataclasses.dataclass(frozen=True)
class Contest:
    fn: Callable[..., Any]
    configs: Sequence[Constants]
    reference: Callable[..., Any] | None
    tolerance: float | None

    def run(self, label: str, arguments: Arguments) -> Timings:
        """Returns the fastest first, and last those that were dropped, of which it warns."""
        arrays = arguments.values()
        calls = [arguments.as_function_of_arrays(self.fn, **x) for x in self.configs]
        faults, expected = self._check(calls, arguments, arrays)
        inputs = measure.copies(arrays, expected)
        right = [i for i in range(len(calls)) if i not in faults]
        with compiling.in_parallel(lambda i: measure.on_every_set(calls[i], inputs), right) as jobs:
            programs = {i: job.result() for i, job in zip(right, jobs, strict=True)}
        times = (
            measure.microseconds(programs, inputs, measure.ROUNDS, measure.PACE) if right else {}
        )
        for i, fault in faults.items():
            warnings.warn(
                f"autotune rejected {spelt(self.configs[i])} for {label}: {fault}", stacklevel=1
            )
        order = *sorted(times, key=times.__getitem__), *faults
        return Timings(Timing(self.configs[i], times.get(i), faults.get(i)) for i in order)

    def _check(
        self, calls: Sequence[Callable[..., Any]], arguments: Arguments, arrays: list[jax.Array]
    ) -> tuple[dict[int, str], Any]:
        """The fault of each config that has one, by its index, and the results that are right."""

        def compile_(call: Callable[..., Any]) -> jax.stages.Compiled:
            with poisoned_results():
                return jax.jit(call).lower(*arrays).compile()

        standard, expected, faults = None, None, {}
        if self.reference:
            reference = jax.jit(arguments.as_function_of_arrays(self.reference))
            standard, expected = "the reference", reference(*arrays)
        with compiling.in_parallel(compile_, calls) as jobs:
            for i, job in enumerate(jobs):
                try:
                    result = jax.block_until_ready(job.result()(*arrays))
                except Exception as error:  # One config's failure should not cost the others.
                    faults[i] = f"{type(error).__name__}: {error}"
                    continue
                if standard is None:
                    standard, expected = spelt(self.configs[i]), result
                elif difference := disagreement(result, expected, self.tolerance):
                    faults[i] = f"against {standard}, {difference}"
        return faults, expected
