"""Times contenders against each other on a card whose clock moves with its power draw."""

import math
import random
import time
from collections.abc import Callable, Mapping

WARM_UP_SECONDS = 1.0
WINDOW_SECONDS = 0.1


def time_in_turns(runs: Mapping[str, Callable[[int], None]], rounds: int) -> dict[str, list[float]]:
    """Seconds per repetition of each of `runs`, in each of `rounds` windows.

    A burst after idle reads high, so the card is first brought to its sustained clock. The order is
    shuffled each round, so that no contender always inherits the same one's heat.
    """

    def window(name: str, repetitions: int) -> float:
        start = time.perf_counter()
        runs[name](repetitions)
        return (time.perf_counter() - start) / repetitions

    for run in runs.values():
        run(1)  # compiles
    repetitions = dict.fromkeys(runs, 2)
    warm_until = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < warm_until:
        for name in runs:
            repetitions[name] = math.ceil(WINDOW_SECONDS / window(name, repetitions[name]))

    seconds: dict[str, list[float]] = {name: [] for name in runs}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(runs), len(runs)):
            seconds[name].append(window(name, repetitions[name]))
    return seconds
