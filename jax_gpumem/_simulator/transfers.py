"""Asynchronous operations, and the groups in which threads wait for them."""

import dataclasses
from collections.abc import Callable, Iterator

from jax_gpumem._simulator import ordering
from jax_gpumem._simulator.faults import Fault, describe
from jax_gpumem._simulator.warp import Warp


class Transfer:
    """An operation that the warp's current instruction starts. It finishes as late as it may.

    That is at the wait for its group, or, once it is in `Gpu.in_flight`, when no warp can go on.
    """

    def __init__(self, warp: Warp, name: str) -> None:
        """`name` is for messages, such as "a bulk copy"."""
        self.warp, self.name, self.lanes = warp, name, warp.active
        self.clock = warp.publish()
        """What a thread that has waited for it is ordered after."""
        self.is_finished = False
        self._statements = warp.statements()
        self._time = ordering.NEVER
        self._steps: list[Callable[[], object]] = []

    def then(self, step: Callable[[], object]) -> None:
        """Leaves `step` until it finishes."""
        self._steps.append(step)

    def finish(self) -> None:
        if self.is_finished:
            return
        self.is_finished, self._time = True, self.warp.cluster.tick()
        self.clock[self.warp.agent + 1] = ordering.end_of(self._time)
        try:
            for step in self._steps:
                step()
        except Fault as fault:
            raise self.warp.error(fault, self._statements) from None
        self._steps.clear()

    def stamp(self) -> int:
        return ordering.stamp(self._time, self._statements[-1].number, self.warp.agent + 1)

    def describe(self) -> str:
        return describe(f"It was started by {self.warp}", self._statements)


@dataclasses.dataclass
class _Group:
    lanes: int
    """The threads that have committed it, and have yet to wait for it."""
    transfers: list[Transfer]


class Groups:
    """A warp's commit groups of one kind. Each kind subclasses it, and gets it from `Warp.state`.

    Each thread counts its own groups. A transfer that several threads started together finishes
    when the first of them waits for it.
    """

    def __init__(self, warp: Warp) -> None:
        self._warp = warp
        self._open: list[Transfer] = []
        self._committed: list[_Group] = []
        warp.at_exit.append(self._check_finished)

    def add(self, transfer: Transfer) -> None:
        self._open.append(transfer)

    def commit(self) -> None:
        lanes = self._warp.active
        self._committed.append(_Group(lanes, [x for x in self._open if x.lanes & lanes]))
        self._open = [x for x in self._open if x.lanes & ~lanes and not x.is_finished]

    def wait(self, pending: int) -> None:
        """Finishes all but the newest `pending` groups of each active thread."""
        # Entry n has the active lanes with at least n groups that are newer than the one in hand.
        having = [self._warp.active] + [0] * pending
        due = []
        for group in reversed(self._committed):
            lanes = group.lanes & having[pending]
            for count in range(pending, 0, -1):
                having[count] |= having[count - 1] & group.lanes
            group.lanes &= ~lanes
            due += [x for x in reversed(group.transfers) if x.lanes & lanes]
        self._committed = [group for group in self._committed if group.lanes]
        for transfer in reversed(due):
            transfer.finish()
            self._warp.acquire(transfer.clock)

    def unfinished(self) -> Iterator[Transfer]:
        self._open = [x for x in self._open if not x.is_finished]
        for transfers in (*(group.transfers for group in self._committed), self._open):
            yield from (x for x in transfers if not x.is_finished)

    def is_abandoned(self, transfer: Transfer) -> bool:
        """Whether nothing will finish a transfer once the warp has exited."""
        return True

    def _check_finished(self) -> None:
        for transfer in filter(self.is_abandoned, self.unfinished()):
            message = f"a warp exits with {transfer.name} in flight; a wait is missing"
            raise Fault(message, other=transfer.describe())
