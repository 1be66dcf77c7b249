"""Lets the warps of a launch take turns, and finds deadlocks.

A warp runs until it has to wait, so the others fall as far behind as they can. The order is random,
but the same on every run.
"""

import functools
import math
import random

import numpy as np

from jax_gpumem._errors import KernelError
from jax_gpumem._simulator import blackwell, instructions, rounding  # noqa: F401 (the decoders)
from jax_gpumem._simulator.decoding import decode
from jax_gpumem._simulator.faults import describe
from jax_gpumem._simulator.machine import Cluster, Gpu
from jax_gpumem._simulator.program import Program
from jax_gpumem._simulator.warp import Warp

# Polls that end this many times in a row with nothing changed are taken for a deadlock.
_MAX_IDLE_TIMEOUTS = 1000
_MAX_THREADS_IN_SM, _MAX_CTAS_IN_SM = 2048, 32
_MAX_PLACES_SHOWN = 6


@functools.lru_cache(32)
def load(ptx: str, kernel: str) -> Program:
    return Program(ptx, kernel, decode)


def run(gpu: Gpu) -> None:
    with np.errstate(all="ignore"), rounding.ieee_arithmetic():
        _Scheduler(gpu).run()


class _Scheduler:
    """Clusters run one at a time, unless one polls global memory and so may need another."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._random = gpu, random.Random(0)
        self._warps: list[Warp] = []
        self._idle_timeouts, self._changes = 0, gpu.changes

    def run(self) -> None:
        gpu = self._gpu
        while self._warps or gpu.in_flight or gpu.unlaunched:
            if self._take_turns():
                continue
            if gpu.in_flight:
                for _ in range(len(gpu.in_flight) // 2 + 1):
                    gpu.in_flight.pop(self._random.randrange(len(gpu.in_flight))).finish()
            elif not self._warps:
                self._start_cluster()
            else:
                self._time_out()

    def _take_turns(self) -> bool:
        """Returns whether any warp moved."""
        self._random.shuffle(self._warps)
        moved = [warp.run() for warp in self._warps]
        self._warps = [warp for warp in self._warps if warp.live]
        return any(moved)

    def _start_cluster(self) -> None:
        self._warps += Cluster(self._gpu, self._gpu.unlaunched.popleft()).warps
        self._gpu.changes += 1

    def _time_out(self) -> None:
        gpu = self._gpu
        if gpu.is_polled and gpu.unlaunched and self._has_room():
            self._start_cluster()
        self._idle_timeouts = self._idle_timeouts + 1 if gpu.changes == self._changes else 0
        if self._idle_timeouts > _MAX_IDLE_TIMEOUTS:
            raise self._deadlock()
        self._changes, gpu.is_polled = gpu.changes, False
        gpu.timeouts += 1
        # Time runs ever faster, up to a second a step, so that a kernel's own deadlines pass.
        gpu.nanoseconds += 1000 << min(self._idle_timeouts, 20)
        if not self._take_turns():
            raise self._deadlock()

    def _has_room(self) -> bool:
        """Whether a card could hold one more cluster, registers aside."""
        gpu = self._gpu
        in_each_sm = min(
            _MAX_CTAS_IN_SM,
            _MAX_THREADS_IN_SM // math.prod(gpu.block),
            gpu.card.shared_bytes // max(gpu.shared_bytes, 1),
        )
        running = len({warp.cta for warp in self._warps})
        return running + math.prod(gpu.cluster_shape) <= in_each_sm * gpu.card.sm_count

    def _deadlock(self) -> KernelError:
        places: dict[tuple, list[Warp]] = {}
        for warp in sorted(self._warps, key=lambda x: (x.cta.index[::-1], x.index)):
            for path in warp.paths:
                places.setdefault((str(path.reason), *path.statements()), []).append(warp)
        waits = []
        for (reason, *statements), (warp, *others) in places.items():
            who = f"{warp} and {len(others)} more wait" if others else f"{warp} waits"
            waits.append(describe(f"{who.capitalize()} for {reason}", statements))
        return self._gpu.program.error("deadlock", *waits[:_MAX_PLACES_SHOWN])
