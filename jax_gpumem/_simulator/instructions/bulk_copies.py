"""Bulk copies and reductions of contiguous bytes, and asynchronous stores to another CTA."""

from collections.abc import Callable

import numpy as np

from jax_gpumem._simulator import addresses, memory
from jax_gpumem._simulator.decoding import Instruction, Run, instruction
from jax_gpumem._simulator.dtypes import opaque, packed
from jax_gpumem._simulator.faults import Fault
from jax_gpumem._simulator.instructions.async_copies import group_instruction
from jax_gpumem._simulator.instructions.atomics import REDUCTIONS, apply_in_turn, update_for
from jax_gpumem._simulator.instructions.hints import ignore_cache_hints, ignore_ordering
from jax_gpumem._simulator.instructions.loads import access_type
from jax_gpumem._simulator.instructions.mbarriers import mbarrier_at
from jax_gpumem._simulator.lanes import lanes_of
from jax_gpumem._simulator.regions import CHUNK, Region
from jax_gpumem._simulator.shared_memory import SharedMemory
from jax_gpumem._simulator.transfers import Groups, Transfer
from jax_gpumem._simulator.warp import Warp

ON_MBARRIER = "mbarrier::complete_tx::bytes"


class BulkGroups(Groups):
    """Bulk and tensor stores. They write global memory at once, so `.read` makes no difference."""


@instruction("cp.async.bulk.commit_group", "cp.async.bulk.wait_group")
def _group(op: Instruction) -> Run:
    op.ignore("read")
    return group_instruction(op, BulkGroups)


def for_each_lane(start: Callable[[Warp, int], None]) -> Run:
    """Each active thread starts an operation of its own."""

    def run(warp: Warp) -> None:
        active = warp.active
        for lane in lanes_of(active).tolist():
            warp.activate(1 << lane)
            try:
                start(warp, lane)
            except Fault as fault:
                fault.lane = lane
                raise
        warp.activate(active)

    return run


def destinations(address: int, mask: int | None) -> list[int]:
    """The same place in each CTA of a multicast's `mask`, if there is one."""
    if mask is None:
        return [address]
    return [addresses.in_cta(address, rank) for rank in range(16) if mask >> rank & 1]


def barrier_beside(barrier: int, destination: int, *, is_multicast: bool) -> int:
    """The address of the mbarrier that counts the bytes which land at `destination`."""
    rank = addresses.rank_at(destination)
    if not is_multicast and addresses.rank_at(barrier) != rank:
        raise Fault("a copy's mbarrier must be in the same block as its destination")
    return addresses.in_cta(barrier, rank)


def chunks_at(warp: Warp, space: str | None, address: int, size: int) -> tuple[Region, np.ndarray]:
    region, offset = memory.span(warp, space, address, size, CHUNK)
    return region, np.arange(offset // CHUNK, (offset + size) // CHUNK)


def _deliver(
    transfer: Transfer,
    region: Region,
    rows: np.ndarray,
    values: np.ndarray,
    reduction: tuple[str, str] | None,
) -> None:
    warp, size = transfer.warp, values.itemsize
    if reduction is None and isinstance(region, SharedMemory):
        region.start_write(transfer, rows, values)
    elif reduction is None:
        region.write(warp, rows, values)
    else:
        region.check_atomic(warp, rows, size, writes=True)
        update, cells = update_for(*reduction, region), region.cells(size)
        if isinstance(region, SharedMemory):
            transfer.then(lambda: apply_in_turn(update, cells, rows, values))
        else:
            cells[rows] = update(cells[rows], values)
            warp.gpu.changes += 1


@instruction("cp.async.bulk", "cp.reduce.async.bulk")
def _bulk_copy(op: Instruction) -> Run:
    ignore_cache_hints(op)
    op.ignore("noftz")
    to_space, from_space = op.space(), op.space()
    reduction = (op.need(*REDUCTIONS), op.type()) if "reduce" in op.name else None
    has_barrier = op.need(ON_MBARRIER, "bulk_group") == ON_MBARRIER
    to, source = op.address(op.operands[0], to_space), op.address(op.operands[1], from_space)
    read_size = op.source(op.operands[2], "u32")
    barrier = op.address(op.operands[3], to_space) if has_barrier else None
    read_mask = op.source(op.operands[4], "u16") if op.has("multicast::cluster") else None

    def start(warp: Warp, lane: int) -> None:
        if (size := int(read_size(warp)[lane])) % CHUNK:
            raise Fault(f"a bulk copy moves a multiple of {CHUNK} bytes, not {size}")
        transfer = Transfer(warp, "a bulk copy")
        region, rows = chunks_at(warp, from_space, int(source(warp)[lane]), size)
        if isinstance(region, SharedMemory):
            values = region.start_read(transfer, rows, CHUNK)
        else:
            values = region.read(warp, rows, CHUNK)
        mask = int(read_mask(warp)[lane]) if read_mask else None
        for address in destinations(int(to(warp)[lane]), mask):
            _deliver(transfer, *chunks_at(warp, to_space, address, size), values, reduction)
            if barrier:
                place = barrier_beside(int(barrier(warp)[lane]), address, is_multicast=bool(mask))
                mbarrier_at(warp, to_space, place).credit(transfer, size)
        if barrier:
            warp.gpu.in_flight.append(transfer)
        else:
            warp.state(BulkGroups).add(transfer)

    return for_each_lane(start)


@instruction("st.async", "red.async")
def _store_async(op: Instruction) -> Run:
    ignore_ordering(op)
    op.need(ON_MBARRIER)
    place, registers, barrier_place = op.operands
    space, name = op.space(), op.need(*REDUCTIONS) if op.name == "red.async" else None
    type_, size = access_type(op, registers)
    to, barrier = op.address(place, space), op.address(barrier_place, space)
    reads = op.sources(registers, type_)

    def start(warp: Warp, lane: int) -> None:
        address, transfer = int(to(warp)[lane]), Transfer(warp, op.name)
        shared, offset = memory.shared_span(warp, space, address, size, size)
        value = packed([read(warp)[lane : lane + 1] for read in reads], opaque(size))
        _deliver(
            transfer, shared, np.array([offset // size]), value, (name, type_) if name else None
        )
        signalled = barrier_beside(int(barrier(warp)[lane]), address, is_multicast=False)
        mbarrier_at(warp, space, signalled).credit(transfer, size)
        warp.gpu.in_flight.append(transfer)

    return for_each_lane(start)
