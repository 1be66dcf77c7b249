"""A CTA's shared memory, which remembers who last touched each part and so finds races."""

from typing import TYPE_CHECKING

import numpy as np

from jax_gpumem._simulator import addresses, ordering
from jax_gpumem._simulator.faults import Fault, describe
from jax_gpumem._simulator.ordering import NEVER, Clock, unordered
from jax_gpumem._simulator.regions import CHUNK, Region, poisoned

if TYPE_CHECKING:
    from jax_gpumem._simulator.transfers import Transfer
    from jax_gpumem._simulator.warp import Warp


class SharedMemory(Region):
    def __init__(self, rank: int, size: int) -> None:
        start = addresses.in_cta(addresses.SHARED_WINDOW + addresses.SHARED_START, rank)
        super().__init__("shared memory", "shared", start, poisoned(size))
        self._is_released = False
        # The records start coarse, which is quick, and are refined by the first narrower access.
        self._unit = CHUNK
        self._writes, self._reads, self._readers = np.zeros((3, -(-size // CHUNK)), np.int64)
        self._being_read: dict[int, tuple[Transfer, np.ndarray, int]] = {}

    def read(self, warp: "Warp", rows: np.ndarray, size: int) -> np.ndarray:
        self._check_after_writes(warp, rows, size, "a read of")
        self._record_read(warp.clock, warp.stamp(), rows, size)
        return self.cells(size).take(rows)

    def write(self, warp: "Warp", rows: np.ndarray, values: np.ndarray) -> None:
        size = values.itemsize
        try:
            self._check_before_write(warp, rows, size)
        except Fault:
            # Threads may all store the same value, as to a flag.
            self.check_atomic(warp, rows, size, writes=True)
            self._check_before_write(warp, rows[self.cells(size)[rows] != values], size)
        self._by_row(self._writes, size)[rows] = warp.stamp()
        super().write(warp, rows, values)

    def check_atomic(self, warp: "Warp", rows: np.ndarray, size: int, *, writes: bool) -> None:
        self._refine(size)
        stamps = self._by_row(self._writes, size).take(rows, 0)
        if np.count_nonzero(stamps >= NEVER):
            raise _race(warp, "a write to" if writes else "a read of", stamps.max(), "write")
        if writes:
            self._check_not_being_read(rows, size)

    def start_read(self, transfer: "Transfer", rows: np.ndarray, size: int) -> np.ndarray:
        """Nothing may write those rows until `transfer` has finished."""
        self._check_after_writes(transfer.warp, rows, size, "a read of")
        self._by_row(self._readers, size)[rows] += 1

        def finish() -> None:
            self._check_is_held(transfer)
            del self._being_read[id(finish)]
            self._by_row(self._readers, size)[rows] -= 1
            self._record_read(transfer.clock, transfer.stamp(), rows, size)

        self._being_read[id(finish)] = transfer, rows, size
        transfer.then(finish)
        return self.cells(size).take(rows)

    def start_write(self, transfer: "Transfer", rows: np.ndarray, values: np.ndarray) -> None:
        """Nothing may touch those rows until `transfer` has finished."""
        size = values.itemsize
        self._check_before_write(transfer.warp, rows, size)
        self._by_row(self._writes, size)[rows] = transfer.stamp()

        def finish() -> None:
            self._check_is_held(transfer)
            self._by_row(self._writes, size)[rows] = transfer.stamp()
            self.cells(size)[rows] = values

        transfer.then(finish)

    def release(self) -> None:
        """Its CTA has exited. The arrays are large, and only the collector would free them."""
        self._is_released, self._cells = True, {}
        self.data = self._writes = self._reads = self._readers = poisoned(0)

    def _check_is_held(self, transfer: "Transfer") -> None:
        if self._is_released:
            raise Fault(f"a block has exited while {transfer.name} was using its shared memory")

    def _check_after_writes(self, warp: "Warp", rows: np.ndarray, size: int, access: str) -> None:
        self._refine(size)
        stamps = self._by_row(self._writes, size).take(rows, 0)
        if np.count_nonzero(late := unordered(stamps, warp.clock)):
            raise _race(warp, access, stamps[late].max(), "write")

    def _check_before_write(self, warp: "Warp", rows: np.ndarray, size: int) -> None:
        self._check_after_writes(warp, rows, size, "a write to")
        self._check_not_being_read(rows, size)
        stamps = self._by_row(self._reads, size).take(rows, 0)
        if np.count_nonzero(late := unordered(stamps, warp.clock)):
            raise _race(warp, "a write to", stamps[late].max(), "read")

    def _check_not_being_read(self, rows: np.ndarray, size: int) -> None:
        if not self._being_read:
            return
        if np.count_nonzero(self._by_row(self._readers, size).take(rows, 0)):
            for transfer, its_rows, its_size in self._being_read.values():
                both = max(size, its_size)
                if np.isin(rows * size // both, its_rows * its_size // both).any():
                    raise Fault(
                        f"a write to shared memory that {transfer.name} is still reading; a wait"
                        " is missing",
                        other=transfer.describe(),
                    )

    def _record_read(self, clock: Clock, stamp: int, rows: np.ndarray, size: int) -> None:
        """Only one reader is remembered. An earlier one stays, unless this one came after it."""
        reads = self._by_row(self._reads, size)
        earlier = reads.take(rows, 0)
        reads[rows] = np.where(unordered(earlier, clock), earlier, stamp)

    def _refine(self, size: int) -> None:
        if size < self._unit:
            records = self._writes, self._reads, self._readers
            self._writes, self._reads, self._readers = np.repeat(records, self._unit // size, 1)
            self._unit = size

    def _by_row(self, records: np.ndarray, size: int) -> np.ndarray:
        return records if size == self._unit else records.reshape(-1, size // self._unit)


def _race(warp: "Warp", access: str, stamp: int, earlier: str) -> Fault:
    number, agent = ordering.statement_and_agent(int(stamp))
    other, statement = warp.cluster.warps[agent // 2], warp.gpu.program.module.statements[number]
    if stamp >= NEVER:
        message = f"{access} shared memory that a copy is still writing; a wait is missing"
        return Fault(message, other=describe(f"The copy was started by {other}", [statement]))
    cure = "a barrier" if agent == other.agent else "a wait or a barrier"
    return Fault(
        f"{access} shared memory races with an earlier {earlier}; {cure} is missing",
        other=describe(f"That {earlier} was by {other}", [statement]),
    )
