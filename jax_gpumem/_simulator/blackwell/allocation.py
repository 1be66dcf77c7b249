"""`tcgen05.alloc`, `tcgen05.dealloc` and `tcgen05.relinquish_alloc_permit`."""

from jax_gpumem._simulator import memory
from jax_gpumem._simulator.blackwell.tensor_memory import (
    CELL_BYTES,
    COLUMNS,
    TensorMemory,
    group_of,
    group_size,
)
from jax_gpumem._simulator.decoding import Instruction, Run, instruction
from jax_gpumem._simulator.dtypes import opaque
from jax_gpumem._simulator.faults import Fault, describe
from jax_gpumem._simulator.instructions.matrices import check_whole_warp
from jax_gpumem._simulator.lanes import in_every_lane
from jax_gpumem._simulator.machine import Cta
from jax_gpumem._simulator.warp import Waiting, Warp

_FEWEST_COLUMNS = 32


class _Requests:
    """What a CTA has asked of the allocator."""

    def __init__(self, cta: Cta) -> None:
        self.made: list[str] = []
        self.most_columns, self.has_permit = COLUMNS, True


def _request(warp: Warp, ctas: list[Cta], request: str) -> Waiting:
    """A pair's warps ask together. The first may have to wait, but that orders nothing."""
    check_whole_warp(warp)
    own = warp.cta.state(_Requests).made
    turn = len(own)
    own.append(request)
    for cta in ctas:
        made = cta.state(_Requests).made
        while len(made) <= turn:
            yield f"the other block of its pair to run {request}"
        if made[turn] != request:
            raise Fault(f"the blocks of a pair disagree: one runs {request}, and one {made[turn]}")


def _check_has_started(warp: Warp, cta: Cta) -> None:
    if not any(warp.clock[x.agent] for x in warp.cluster.warps if x.cta is cta):
        raise Fault(f"tcgen05.alloc needs {cta} to have started; a cluster barrier is missing")


@instruction("tcgen05.alloc", aligned=True)
def _allocate(op: Instruction) -> Run:
    size, space = group_size(op), op.space()
    op.need("b32")
    result, read_count = op.address(op.operands[0], space), op.uniform(op.operands[1])

    def run(warp: Warp) -> Waiting:
        count, ctas, requests = read_count(warp), group_of(warp, size), warp.cta.state(_Requests)
        if count.bit_count() != 1 or not _FEWEST_COLUMNS <= count <= COLUMNS:
            raise Fault(
                f"tcgen05.alloc takes a power of two from {_FEWEST_COLUMNS} to {COLUMNS} columns,"
                f" not {count}"
            )
        if not requests.has_permit:
            raise Fault("tcgen05.alloc comes after its block has relinquished the permit")
        if count > requests.most_columns:
            raise Fault(
                f"a block's allocations must not grow, but {count} columns follow"
                f" {requests.most_columns}"
            )
        requests.most_columns = count
        for cta in ctas:
            _check_has_started(warp, cta)
        yield from _request(warp, ctas, f"tcgen05.alloc of {count} columns")
        own = warp.cta.state(TensorMemory)
        while (columns := own.find_room(count)) is None:
            yield f"{count} columns of tensor memory to be free"
        own.allocate(columns, describe(f"They were allocated by {warp}", warp.statements()))
        address = in_every_lane(columns.start, opaque(CELL_BYTES))
        memory.store(warp, "shared", result(warp), address, warp.active)

    return run


@instruction("tcgen05.dealloc", aligned=True)
def _free(op: Instruction) -> Run:
    size = group_size(op)
    op.need("b32")
    read_address, read_count = map(op.uniform, op.operands)

    def run(warp: Warp) -> Waiting:
        address, count, ctas = read_address(warp), read_count(warp), group_of(warp, size)
        yield from _request(warp, ctas, f"tcgen05.dealloc of {count} columns at {address:#x}")
        columns = range(address, address + count)
        warp.cta.state(TensorMemory).free(columns)
        for cta in ctas:
            cta.state(TensorMemory).check_is_unused(warp, columns)

    return run


@instruction("tcgen05.relinquish_alloc_permit", aligned=True)
def _relinquish(op: Instruction) -> Run:
    size = group_size(op)

    def run(warp: Warp) -> Waiting:
        warp.cta.state(_Requests).has_permit = False
        yield from _request(warp, group_of(warp, size), op.name)

    return run
