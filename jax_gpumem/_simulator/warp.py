"""How a warp steps through its instructions, diverges, waits and converges again."""

import collections
import dataclasses
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING

import numpy as np

from jax_gpumem._errors import KernelError
from jax_gpumem._simulator import ordering
from jax_gpumem._simulator.extensible import Extensible
from jax_gpumem._simulator.faults import Fault, describe
from jax_gpumem._simulator.lanes import WARP_SIZE, flags_of
from jax_gpumem._simulator.ptx import Function, Statement
from jax_gpumem._simulator.regions import Region, Stack
from jax_gpumem._simulator.registers import Registers

if TYPE_CHECKING:
    from jax_gpumem._simulator.machine import Cta

# An instruction that may have to wait is a generator. It yields what it is waiting for, which a
# report of deadlock prints, and is resumed in each of the warp's turns.
Waiting = Generator[object, None, None]
# None goes on to the next instruction, and an index jumps there. Paths replace the current one.
type Run = Callable[[Warp], int | list[Path] | Waiting | None]

_POLLS_IN_A_TURN = 4


class Frame:
    """One call of a function."""

    def __init__(self, warp: "Warp", function: Function, caller: "Path | None") -> None:
        self.function, self.caller = function, caller
        self.code = warp.gpu.program.code_of(function)
        self.registers = Registers()
        self.calls: tuple[int, ...] = (*caller.frame.calls, caller.at) if caller else ()
        self.start: int = caller.frame.end if caller else 0
        self.end: int = self.start + warp.gpu.program.frame_sizes[function]
        """Its variables lie from `start` to `end` in local memory."""
        self.on_return: Callable[[Warp], None] | None = None
        warp.stack.reserve(self.end)


@dataclasses.dataclass(eq=False, slots=True)
class Path:
    """Lanes that are at the same instruction."""

    frame: Frame
    at: int
    lanes: int
    needs_whole_warp: bool = False
    waiting: Waiting | None = None
    active: int = 0
    """While it waits, the lanes for which the instruction runs."""
    reason: object = "the rest of its warp"

    def statements(self) -> list[Statement]:
        """The calls that led here, and then the instruction."""
        outer = self.frame.caller.statements() if self.frame.caller else []
        return [*outer, self.frame.function.statements[self.at]]


class Warp(Extensible):
    active: int
    """The mask of the lanes that run the current instruction."""
    keeps: np.ndarray | None
    """Flags the lanes whose registers that instruction must leave alone, if there are any."""

    def __init__(self, cta: "Cta", index: int, threads: int) -> None:
        super().__init__()
        self.cta, self.cluster, self.gpu, self.index = cta, cta.cluster, cta.cluster.gpu, index
        self.live = 2 ** min(threads, WARP_SIZE) - 1
        """The mask of the lanes that have not exited."""
        self.agent = 2 * len(self.cluster.warps)
        self.clock = self.cluster.new_clock()
        self._advance_clock()
        self.stack = Stack()
        self.frame, self.at = Frame(self, self.gpu.program.kernel, None), 0
        self.registers = self.frame.registers
        self.paths = [Path(self.frame, 0, self.live)]
        self._polls = collections.Counter[tuple[Region | None, bytes]]()

    def activate(self, lanes: int) -> None:
        self.active = lanes
        self.keeps = None if lanes == self.live else flags_of(self.live & ~lanes)

    def run(self) -> bool:
        """Goes on until every lane has exited or must wait. Returns whether any moved."""
        moved = False
        try:
            while True:
                for path in self.paths:
                    if path.waiting is not None:
                        self._enter(path, path.active)
                        moved |= self._resume(path, path.waiting)
                ready = self._ready_paths()
                if not ready:
                    return moved
                self._follow(*ready[:2])
                moved = True
        except Fault as fault:
            raise self.error(fault, self.statements()) from None

    def _ready_paths(self) -> list[Path]:
        """Joins paths that have met. The earliest goes first, so that it catches the others up."""
        places: dict[tuple[Frame, int], Path] = {}
        for path in [x for x in self.paths if x.waiting is None]:
            if (first := places.setdefault((path.frame, path.at), path)) is not path:
                first.lanes |= path.lanes
                self.paths.remove(path)
        ready = [x for x in places.values() if x.lanes == self.live or not x.needs_whole_warp]
        return sorted(ready, key=lambda x: (*x.frame.calls, x.at)) if len(ready) > 1 else ready

    def _follow(self, path: Path, next_path: Path | None = None) -> None:
        self._enter(path, path.lanes)
        code, outcome = path.frame.code, None
        if next_path is None:
            while True:
                while (outcome := code[self.at](self)) is None:
                    self.at += 1
                if not isinstance(outcome, int):
                    break
                self.at = outcome
        else:
            meeting = next_path.at if next_path.frame is path.frame else -1
            while self.at != meeting and (outcome := code[self.at](self)) is None:
                self.at += 1
        path.at, path.needs_whole_warp = self.at, False
        if isinstance(outcome, int):
            path.at = outcome
        elif isinstance(outcome, list):
            self.paths.remove(path)
            self.paths += outcome
        elif outcome is not None:
            self._resume(path, outcome)

    def _enter(self, path: Path, lanes: int) -> None:
        self.frame, self.registers, self.at = path.frame, path.frame.registers, path.at
        self.activate(lanes)

    def _resume(self, path: Path, waiting: Waiting) -> bool:
        """Returns whether the instruction is done."""
        if (reason := next(waiting, None)) is None:
            path.waiting, path.at, path.reason = None, path.at + 1, "the rest of its warp"
            return True
        path.waiting, path.active, path.reason = waiting, self.active, reason
        return False

    def exit(self) -> None:
        """Ends the active lanes."""
        self.live &= ~self.active
        if not self.live:
            self.check_exit()
            self.cta.retire(self)
            self.registers.clear()  # Only the collector would free them, and late.

    def poll(self, region: Region | None = None, rows: bytes = b"") -> Waiting:
        """Follows a look at those rows, or at the time. A warp that keeps on lets others run."""
        self._polls[region, rows] += 1
        if self._polls[region, rows] % _POLLS_IN_A_TURN == 0:
            self.gpu.is_polled |= region is not None and region.space == "global"
            timeouts = self.gpu.timeouts
            while self.gpu.timeouts == timeouts:
                yield f"a change in {region.name}" if region else "time to pass"

    def stamp(self) -> int:
        statement = self.frame.function.statements[self.at]
        return ordering.stamp(self._time, statement.number, self.agent)

    def publish(self) -> ordering.Clock:
        """A clock that orders whoever acquires it after all that the warp has done so far."""
        clock = self.clock.copy()
        self._advance_clock()
        return clock

    def acquire(self, clock: ordering.Clock) -> None:
        ordering.merge(self.clock, clock)

    def _advance_clock(self) -> None:
        self._time = self.cluster.tick()
        self.clock[self.agent] = ordering.end_of(self._time)

    def statements(self) -> list[Statement]:
        return Path(self.frame, self.at, 0).statements()

    def error(self, fault: Fault, statements: list[Statement]) -> KernelError:
        who = str(self)
        if fault.lane is not None:
            thread = np.unravel_index(self.index * WARP_SIZE + fault.lane, self.gpu.block, "F")
            who = f"thread {tuple(map(int, thread))} of {self.cta}"
        return self.gpu.program.error(str(fault), describe(f"In {who}", statements), fault.other)

    def __str__(self) -> str:
        return f"warp {self.index} of {self.cta}"
