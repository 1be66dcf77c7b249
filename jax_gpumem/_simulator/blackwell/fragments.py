"""`tcgen05.ld` and `tcgen05.st`, which move a warp's fragment, and their waits."""

from collections.abc import Callable

import numpy as np

from jax_gpumem._simulator.blackwell.tensor_memory import (
    LANE_GROUP,
    LANES,
    Block,
    TensorMemory,
    lane_and_column,
)
from jax_gpumem._simulator.decoding import Instruction, Run, as_list, instruction
from jax_gpumem._simulator.faults import Fault
from jax_gpumem._simulator.instructions.matrices import check_whole_warp
from jax_gpumem._simulator.lanes import WARP_SIZE
from jax_gpumem._simulator.operands import Address
from jax_gpumem._simulator.transfers import Transfer
from jax_gpumem._simulator.warp import Warp

type _Cells = tuple[np.ndarray, np.ndarray]

# By shape: the lane and the column that go with register r of thread t. The manual only draws
# these, so they are as CUTLASS's copy traits give them.
_SHAPES: dict[str, Callable[[np.ndarray, np.ndarray], _Cells]] = {
    "32x32b": lambda t, r: (t, r),
    "16x32bx2": lambda t, r: (t % 16, r),
    "16x64b": lambda t, r: (t // 4 + t % 2 * 8, t // 2 % 2 + r * 2),
    "16x128b": lambda t, r: (t // 4 + r % 2 * 8, t % 4 + r // 2 * 4),
    "16x256b": lambda t, r: (t // 4 + r // 2 % 2 * 8, t % 4 * 2 + r % 2 + r // 4 * 8),
}
_LOW_HALF, _HIGH_HALF = np.uint32(0xFFFF), np.uint32(0xFFFF0000)


class _Unfinished(dict[str, list[Transfer]]):
    """A warp's loads and stores, by the name of their instruction."""

    def __init__(self, warp: Warp) -> None:
        super().__init__({"tcgen05.ld": [], "tcgen05.st": []})


class _Fragment:
    """Where an instruction's registers lie. A packed one holds the low halves of two columns."""

    def __init__(
        self, op: Instruction, place: Address, registers: int, split: list[int], *, is_packed: bool
    ) -> None:
        """`split` has the offset of the second half-warp's columns, if the shape takes one."""
        shape, self._name = op.need(*_SHAPES), op.name
        op.need(*(f"x{2**i}" for i in range(8)))
        op.need("b32")
        self._read_base, self._offset = op.uniform(place.base), place.offset
        register, thread = np.indices((registers, WARP_SIZE))
        self._lanes, columns = _SHAPES[shape](thread, register)
        columns = columns * (1 + is_packed)
        self._height, self._width = int(self._lanes.max()) + 1, int(columns.max()) + 1 + is_packed
        self._columns = columns + thread // LANE_GROUP * sum(split)
        self._first_columns = 0, *split

    def start(self, warp: Warp, *, writes: bool) -> tuple[np.ndarray, _Cells]:
        """Returns the CTA's cells, and the index of the one for each register and thread."""
        check_whole_warp(warp)
        lane, column = lane_and_column(self._read_base(warp) + self._offset)
        own = warp.index * WARP_SIZE % LANES
        if lane not in range(own, own + WARP_SIZE, self._height):
            raise Fault(
                f"warp {warp.index} reaches only lanes {own} to {own + WARP_SIZE - 1} of tensor"
                f" memory, {self._height} at a time, but {self._name} starts at lane {lane}"
            )
        memory, transfer = warp.cta.state(TensorMemory), Transfer(warp, self._name)
        for first in self._first_columns:
            columns = range(column + first, column + first + self._width)
            block = Block(range(lane, lane + self._height, LANE_GROUP), columns)
            memory.use(transfer, block, writes=writes, pipeline=None)
        warp.state(_Unfinished)[self._name].append(transfer)
        return memory.data, (self._lanes + lane, self._columns + column)


@instruction("tcgen05.ld", aligned=True)
def _load(op: Instruction) -> Run:
    """A use of its registers needs no wait. Whatever overwrites its source does."""
    if op.take("red", "spcompress"):
        raise op.unsupported()
    (registers, place, *split), is_packed = op.operands, op.has("pack::16b")
    fragment = _Fragment(op, place, len(as_list(registers)), split, is_packed=is_packed)
    writes = op.targets(registers, "b32")

    def run(warp: Warp) -> None:
        cells, (lanes, columns) = fragment.start(warp, writes=False)
        values = cells[lanes, columns]
        if is_packed:
            values = values & _LOW_HALF | cells[lanes, columns + 1] << 16
        for write, row in zip(writes, values, strict=True):
            write(warp, row)

    return run


@instruction("tcgen05.st", aligned=True)
def _store(op: Instruction) -> Run:
    (place, *split, registers), is_packed = op.operands, op.has("unpack::16b")
    fragment = _Fragment(op, place, len(as_list(registers)), split, is_packed=is_packed)
    reads = op.sources(registers, "b32")

    def run(warp: Warp) -> None:
        cells, (lanes, columns) = fragment.start(warp, writes=True)
        values = np.array([read(warp) for read in reads])
        if is_packed:  # The manual does not say what the high halves get, so they get poison.
            cells[lanes, columns + 1] = values >> 16 | _HIGH_HALF
            values |= _HIGH_HALF
        cells[lanes, columns] = values

    return run


@instruction("tcgen05.wait::ld", "tcgen05.wait::st", aligned=True)
def _wait(op: Instruction) -> Run:
    name = op.name.replace("wait::", "")

    def run(warp: Warp) -> None:
        transfers = warp.state(_Unfinished)[name]
        for transfer in transfers:
            transfer.finish()
            warp.acquire(transfer.clock)
        transfers.clear()

    return run
