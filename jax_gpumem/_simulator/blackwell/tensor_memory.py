"""A CTA's tensor memory: 128 lanes by 512 columns of 32 bits."""

import functools
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from jax_gpumem._simulator.blackwell.hazards import Access, History
from jax_gpumem._simulator.decoding import Instruction
from jax_gpumem._simulator.dtypes import POISON
from jax_gpumem._simulator.faults import Fault
from jax_gpumem._simulator.machine import Cta
from jax_gpumem._simulator.regions import poisoned
from jax_gpumem._simulator.transfers import Transfer
from jax_gpumem._simulator.warp import Warp

LANES, COLUMNS, CELL_BYTES = 128, 512, 4
# No instruction touches fewer lanes than this.
LANE_GROUP = 16


class Block(NamedTuple):
    """Some columns of some groups of lanes."""

    first_lanes: range
    columns: range

    @property
    def cells(self) -> int:
        """As `Access.cells`."""
        row = 2 ** len(self.columns) - 1 << self.columns.start
        return sum(row << lane // LANE_GROUP * COLUMNS for lane in self.first_lanes)

    @property
    def selection(self) -> tuple[np.ndarray, slice]:
        """An index into `TensorMemory.data`."""
        return _lanes_from(self.first_lanes), slice(self.columns.start, self.columns.stop)


@functools.cache
def _lanes_from(first_lanes: range) -> np.ndarray:
    return np.add.outer(first_lanes, range(LANE_GROUP)).ravel()


def all_lanes_of(columns: range) -> Block:
    return Block(range(0, LANES, LANE_GROUP), columns)


def lane_and_column(address: int) -> tuple[int, int]:
    return divmod(address % 2**32, 2**16)


class TensorMemory:
    def __init__(self, cta: Cta) -> None:
        self._cta, self._history = cta, History()
        self.data = poisoned(LANES * COLUMNS * CELL_BYTES).view(np.uint32).reshape(LANES, COLUMNS)
        self._allocations: dict[range, str] = {}
        """Where in the source each was made."""
        cta.at_exit.append(self._check_is_free)

    def find_room(self, count: int) -> range | None:
        """Another CTA on the SM may hold the first columns, so this prefers the last."""
        places = (range(x, x + count) for x in range(COLUMNS - count, -1, -count))
        return next((x for x in places if not _overlap(x, self._allocations)), None)

    def allocate(self, columns: range, place: str) -> None:
        self._allocations[columns] = place
        self._history.forget(all_lanes_of(columns).cells)
        self.data[:, columns.start : columns.stop].view(np.uint8).fill(POISON)

    def check_is_unused(self, warp: Warp, columns: range) -> None:
        for access in self._history.touching(all_lanes_of(columns).cells):
            access.check_is_complete(warp, "tcgen05.dealloc")

    def free(self, columns: range) -> None:
        if self._allocations.pop(columns, None) is None:
            raise Fault(f"tcgen05.dealloc frees {_listed([columns])}, but {self._holdings()}")

    def use(self, transfer: Transfer, block: Block, *, writes: bool, pipeline: Hashable) -> None:
        """Comes before an access to `data`, and refuses one that strays or races."""
        if _overlap(block.columns, self._allocations) < len(block.columns):
            raise Fault(
                f"an access to tensor memory is out of bounds: {transfer.name} uses"
                f" {_listed([block.columns])}, but {self._holdings()}"
            )
        self._history.add(Access(transfer, block.cells, writes, pipeline))

    def _holdings(self) -> str:
        return f"{self._cta} has allocated {_listed(self._allocations) or 'none'}"

    def _check_is_free(self) -> None:
        if self._allocations:
            raise Fault(
                f"a block exits with {_listed(self._allocations)} of tensor memory; a"
                " tcgen05.dealloc is missing",
                other="\n".join(self._allocations.values()),
            )


def _overlap(columns: range, others: Iterable[range]) -> int:
    return sum(len(range(max(columns.start, x.start), min(columns.stop, x.stop))) for x in others)


def _listed(ranges: Iterable[range]) -> str:
    return " and ".join(f"columns {x.start} to {x.stop - 1}" for x in ranges)


def group_size(op: Instruction) -> int:
    """Takes `.cta_group`. ptxas sees to it that a kernel has only one."""
    return 1 if op.need("cta_group::1", "cta_group::2") == "cta_group::1" else 2


def group_of(warp: Warp, size: int) -> list[Cta]:
    """The warp's CTA, or its pair with the even one first."""
    first = warp.cta.rank // size * size
    ctas = warp.cluster.ctas[first : first + size]
    if len(ctas) < size:
        raise Fault(
            f".cta_group::2 needs a pair of blocks, but the cluster has {len(warp.cluster.ctas)}"
        )
    for cta in ctas:
        if not cta.live_warps:
            raise Fault(f".cta_group::2 needs both blocks of a pair, but {cta} has exited")
    return ctas
