"""`cp.async`: each thread's own copies from global to shared memory."""

import weakref

import numpy as np

from jax_gpumem._simulator import memory
from jax_gpumem._simulator.decoding import Instruction, Run, instruction, of_active
from jax_gpumem._simulator.dtypes import unpacked
from jax_gpumem._simulator.faults import Fault
from jax_gpumem._simulator.instructions.hints import ignore_cache_hints
from jax_gpumem._simulator.instructions.mbarriers import mbarrier_at
from jax_gpumem._simulator.lanes import WARP_SIZE, lanes_of, mask_of
from jax_gpumem._simulator.ordering import merge
from jax_gpumem._simulator.ptx import Register
from jax_gpumem._simulator.transfers import Groups, Transfer
from jax_gpumem._simulator.warp import Warp


class _Copies(Groups):
    def __init__(self, warp: Warp) -> None:
        super().__init__(warp)
        self.tracked: weakref.WeakSet[Transfer] = weakref.WeakSet()
        """Those that an mbarrier waits for."""

    def is_abandoned(self, transfer: Transfer) -> bool:
        return transfer not in self.tracked


@instruction("cp.async.ca", "cp.async.cg")
def _copy(op: Instruction) -> Run:
    ignore_cache_hints(op)
    to, source, size, given = [*op.operands, op.operands[2]][:4]
    destination, origin = op.address(to, op.space()), op.address(source, op.space())
    # The last operand is the number of bytes to read, or a predicate that says to read none.
    register = op.find(given)
    is_predicate = isinstance(register, Register) and register.dtype == bool
    read_given = op.source(given, "pred" if is_predicate else "u32")

    def run(warp: Warp) -> None:
        sizes = np.where(read_given(warp), 0, size) if is_predicate else read_given(warp)
        values = _read(warp, origin(warp), sizes, size)
        (piece,) = memory.locate(warp, "shared", destination(warp), size, warp.active)
        transfer = Transfer(warp, "cp.async")
        warp.cta.shared.start_write(transfer, piece.rows, values.take(piece.lanes))
        warp.state(_Copies).add(transfer)

    return run


def _read(warp: Warp, places: np.ndarray, sizes: np.ndarray, size: int) -> np.ndarray:
    """Zeros take the place of the bytes past each lane's size, which need not exist."""
    whole = mask_of(sizes == size) & warp.active
    values = (
        memory.load(warp, "global", places, size, whole)
        if whole
        else np.zeros(WARP_SIZE, f"V{size}")
    )
    if whole != warp.active:
        for lane in lanes_of(mask_of(sizes != 0) & warp.active & ~whole).tolist():
            if (count := int(sizes[lane])) > size:
                raise Fault(f"a copy of {size} bytes is to read {count}", lane=lane)
            region, offset = memory.span(warp, "global", int(places[lane]), count, size)
            unpacked(values, region.data.dtype)[lane, :count] = region.data[offset : offset + count]
    return values


def group_instruction(op: Instruction, kind: type[Groups]) -> Run:
    """Decodes `commit_group`, `wait_group` or `wait_all` for one kind of group."""
    verb = op.name.rpartition(".")[2]
    pending = op.operands[0] if verb == "wait_group" else 0

    def run(warp: Warp) -> None:
        groups = warp.state(kind)
        if verb != "wait_group":
            groups.commit()
        if verb != "commit_group":
            groups.wait(pending)

    return run


@instruction("cp.async.commit_group", "cp.async.wait_group", "cp.async.wait_all")
def _group(op: Instruction) -> Run:
    return group_instruction(op, _Copies)


@instruction("cp.async.mbarrier.arrive")
def _arrive_after_copies(op: Instruction) -> Run:
    op.need("b64")
    is_counted, address = op.has("noinc"), op.address(op.operands[0], op.space())

    def run(warp: Warp) -> None:
        groups, arrival = warp.state(_Copies), Transfer(warp, "cp.async")
        copies = [x for x in groups.unfinished() if x.lanes & warp.active]
        groups.tracked.update(copies)
        places = of_active(warp, address(warp))
        arrivals = {mbarrier_at(warp, "shared", x): places.count(x) for x in dict.fromkeys(places)}
        for barrier, count in arrivals.items():
            barrier.pending += 0 if is_counted else count

        def arrive() -> None:
            for copy in copies:
                copy.finish()
                merge(arrival.clock, copy.clock)
            for barrier, count in arrivals.items():
                barrier.update(arrival.clock, arrivals=count)

        arrival.then(arrive)
        warp.gpu.in_flight.append(arrival)

    return run
