"""Times contenders against each other on a card whose clock moves with its power draw."""

import math
import random
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

PEAK_FLOPS, PEAK_BYTES_PER_SECOND = 700e12, 3e12
ALLOWED_SHARE, ALLOWED_SECONDS = 0.05, 2e-6
# The inputs rotate through several times the L2 cache, so that no op finds them there.
_ROTATION_BYTES = 200e6
# One call should outlast its own dispatch, even at the card's best rates.
_CALL_SECONDS = 1e-3

# A `Run` makes the given number of calls, and waits for the device.
Run = Callable[[int], None]


class Pace(NamedTuple):
    warm_up_seconds: float
    window_seconds: float


def slowest_allowed(xla_seconds: float) -> float:
    """The longest that `implementation=None` may take, where XLA takes this long."""
    return xla_seconds + max(ALLOWED_SHARE * xla_seconds, ALLOWED_SECONDS)


def input_sets(flops: int, input_bytes: int, result_bytes: int) -> int:
    """The number of input sets on which one timed call must run an op."""
    fastest = max(flops / PEAK_FLOPS, (input_bytes + result_bytes) / PEAK_BYTES_PER_SECOND)
    return math.ceil(max(2, _ROTATION_BYTES / input_bytes, _CALL_SECONDS / fastest))


def normal(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    # Drawn directly in bfloat16, the values would have too few distinct bit patterns.
    values = jax.random.normal(key, shape, jnp.float32)
    return (values * 30 if jnp.issubdtype(dtype, jnp.integer) else values).astype(dtype)


def keep_alive(results: Sequence[jax.Array]) -> Any:
    """A scalar for which XLA has to compute the whole of each result."""
    return sum(result[(0,) * result.ndim] for result in lax.optimization_barrier(results))


def repeated(call: Callable[[], Any]) -> Run:
    def run(times: int) -> None:
        # Results that were kept would move the buffers, and XLA would update its CUDA graph.
        for _ in range(times - 1):
            call()
        jax.block_until_ready(call())

    return run


def time_in_turns[Name](
    runs: Mapping[Name, Run], rounds: int, pace: Pace
) -> dict[Name, list[float]]:
    """Seconds per repetition of each of `runs`, in each of `rounds` windows.

    A burst after idle reads high, so the card is first brought to its sustained clock. The order is
    shuffled each round, so that no contender always inherits the same one's heat.
    """

    def window(name: Name, repetitions: int) -> float:
        # `timeit` holds off the garbage collector, whose pause can outlast a window.
        return timeit.timeit(lambda: runs[name](repetitions), number=1) / repetitions

    for run in runs.values():
        run(1)  # compiles
    repetitions = dict.fromkeys(runs, 2)
    warm_until = time.perf_counter() + pace.warm_up_seconds
    while time.perf_counter() < warm_until:
        for name in runs:
            repetitions[name] = math.ceil(pace.window_seconds / window(name, repetitions[name]))

    seconds: dict[Name, list[float]] = {name: [] for name in runs}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(runs), len(runs)):
            seconds[name].append(window(name, repetitions[name]))
    return seconds
