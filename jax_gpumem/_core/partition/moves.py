"""How an array gets from one sharding to another."""

from collections.abc import Sequence
from typing import NamedTuple

MeshAxes = tuple[str, ...]
# The mesh axes along each axis of an array, major first.
Spec = Sequence[MeshAxes]


class Exchange(NamedTuple):
    """An all-to-all, by which mesh axes pass from one of an array's axes to another."""

    axes: MeshAxes
    source: int
    target: int

    def undone(self, after: Spec) -> Spec:
        before = list(after)
        before[self.source] += self.axes
        before[self.target] = after[self.target][: -len(self.axes)]
        return before


class Move(NamedTuple):
    held: Spec
    needed: Spec

    @property
    def is_a_gather(self) -> bool:
        return _is_finer(self.held, self.needed) and not _is_finer(self.needed, self.held)

    @property
    def is_a_gather_or_a_slice(self) -> bool:
        return self.is_a_gather or _is_finer(self.needed, self.held)

    @property
    def exchange(self) -> Exchange | None:
        """The one all-to-all that makes the move, if there is one."""
        kept = [min(pair, key=len) for pair in zip(self.held, self.needed, strict=True)]
        if not (_is_finer(self.held, kept) and _is_finer(self.needed, kept)):
            return None
        lost, gained = (_beyond(spec, kept) for spec in self)
        if len(lost) != 1 or [*lost.values()] != [*gained.values()]:
            return None
        (source,), (target,) = lost, gained
        return Exchange(lost[source], source, target)


def _is_finer(first: Spec, second: Spec) -> bool:
    """Whether slicing the second gives the first, and so gathering the first gives the second."""
    return all(x[: len(y)] == y for x, y in zip(first, second, strict=True))


def _beyond(spec: Spec, coarser: Spec) -> dict[int, MeshAxes]:
    pairs = enumerate(zip(spec, coarser, strict=True))
    return {i: x[len(y) :] for i, (x, y) in pairs if x != y}
