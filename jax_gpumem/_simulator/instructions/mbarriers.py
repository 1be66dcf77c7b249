"""The barriers in shared memory, which count both arrivals and bytes."""

import numpy as np

from jax_gpumem._simulator import memory, ordering
from jax_gpumem._simulator.decoding import Instruction, Run, instruction, of_active
from jax_gpumem._simulator.faults import Fault
from jax_gpumem._simulator.instructions.hints import ignore_ordering
from jax_gpumem._simulator.lanes import WARP_SIZE, flags_of, lanes_of
from jax_gpumem._simulator.machine import Cta
from jax_gpumem._simulator.transfers import Transfer
from jax_gpumem._simulator.warp import Waiting, Warp

_SIZE, _MAX_COUNT = 8, 2**20 - 1


class Mbarrier:
    def __init__(self, cta: Cta, count: int) -> None:
        self._cta = cta
        self.count = self.pending = count
        self.bytes_due = self.phase = 0
        self._clock = cta.cluster.new_clock()
        self.completed_clock = cta.cluster.new_clock()
        """What a thread that has seen the latest phase complete is ordered after."""

    def update(self, clock: ordering.Clock, *, arrivals: int = 0, bytes_due: int = 0) -> None:
        """`clock` is what the arrival, or the landing of bytes, publishes."""
        if not self._cta.live_warps:
            raise Fault(f"an mbarrier of {self._cta} is signalled after that block has exited")
        self.pending -= arrivals
        self.bytes_due += bytes_due
        if self.pending < 0:
            raise Fault(f"an mbarrier has more than its {self.count} arrivals in one phase")
        if abs(self.bytes_due) > _MAX_COUNT:
            raise Fault(f"an mbarrier counts up to {_MAX_COUNT} bytes, not {abs(self.bytes_due)}")
        ordering.merge(self._clock, clock)
        self._cta.cluster.gpu.changes += 1
        if self.pending == 0 and self.bytes_due == 0:
            self.pending, self.phase = self.count, self.phase + 1
            self.completed_clock = self._clock.copy()

    def credit(self, transfer: Transfer, size: int) -> None:
        """Counts that many bytes when `transfer` finishes."""
        transfer.then(lambda: self.update(transfer.clock, bytes_due=-size))

    def __str__(self) -> str:
        return (
            f"an mbarrier whose phase {self.phase} lacks {self.pending} of {self.count} arrivals"
            f" and {self.bytes_due} bytes"
        )


class _Mbarriers(dict[int, Mbarrier]):
    """A CTA's, by generic address."""

    def __init__(self, cta: Cta) -> None:
        super().__init__()


def mbarrier_at(warp: Warp, space: str | None, address: int) -> Mbarrier:
    memory.shared_span(warp, space, address, _SIZE, _SIZE)
    if (barrier := warp.cluster.cta_at(address).state(_Mbarriers).get(address)) is None:
        raise Fault("an mbarrier is used before it is initialised")
    return barrier


@instruction("mbarrier.init", "mbarrier.inval")
def _initialise(op: Instruction) -> Run:
    space, is_init = op.space(), op.name == "mbarrier.init"
    op.need("b64")
    address = op.address(op.operands[0], space)
    count = op.source(op.operands[1] if is_init else 0, "u32")

    def run(warp: Warp) -> None:
        barriers = warp.cta.state(_Mbarriers)
        for place, arrivals in zip(
            *(of_active(warp, x(warp)) for x in (address, count)), strict=True
        ):
            memory.shared_span(warp, "shared", place, _SIZE, _SIZE)
            if not is_init:
                barriers.pop(place, None)
            elif 1 <= arrivals <= _MAX_COUNT:
                barriers[place] = Mbarrier(warp.cta, arrivals)
            else:
                raise Fault(f"an mbarrier counts 1 to {_MAX_COUNT} arrivals, not {arrivals}")

    return run


@instruction("mbarrier.arrive", "mbarrier.arrive_drop")
def _arrive(op: Instruction) -> Run:
    """The state that it returns is the phase, with the pending count in the upper half."""
    ignore_ordering(op)
    op.ignore("noComplete")
    op.need("b64")
    space, expects_bytes, drops = op.space(), op.has("expect_tx"), op.name.endswith("drop")
    result, place, number = [*op.operands, 1][:3]
    write, address, amount = (
        op.target(result, "u64"),
        op.address(place, space),
        op.source(number, "u32"),
    )

    def run(warp: Warp) -> None:
        clock, states = warp.publish(), np.zeros(WARP_SIZE, np.uint64)
        places, amounts = address(warp), amount(warp)
        for lane in lanes_of(warp.active).tolist():
            barrier = mbarrier_at(warp, space, int(places[lane]))
            arrivals, size = (1, int(amounts[lane])) if expects_bytes else (int(amounts[lane]), 0)
            states[lane] = barrier.pending << 32 | barrier.phase
            barrier.count -= arrivals * drops
            barrier.update(clock, arrivals=arrivals, bytes_due=size)
        write(warp, states)

    return run


@instruction("mbarrier.pending_count")
def _pending_count(op: Instruction) -> Run:
    return op.elementwise(lambda state: (state >> 32).astype(np.uint32), "u32", op.need("b64"))


@instruction("mbarrier.expect_tx", "mbarrier.complete_tx")
def _count_bytes(op: Instruction) -> Run:
    ignore_ordering(op)
    op.need("b64")
    space, sign = op.space(), 1 if op.name == "mbarrier.expect_tx" else -1
    reads = op.address(op.operands[0], space), op.source(op.operands[1], "u32")

    def run(warp: Warp) -> None:
        clock = warp.publish()
        for place, size in zip(*(of_active(warp, read(warp)) for read in reads), strict=True):
            mbarrier_at(warp, space, place).update(clock, bytes_due=sign * size)

    return run


@instruction("mbarrier.try_wait", "mbarrier.test_wait")
def _wait(op: Instruction) -> Run:
    """It gives up only when nothing else can happen, which saves running the loop round it."""
    ignore_ordering(op)
    op.ignore("parity")
    op.need("b64")
    write = op.target(op.operands[0], "pred")
    reads = op.address(op.operands[1], op.space()), op.source(op.operands[2], "u32")

    def run(warp: Warp) -> Waiting:
        asked = list(zip(*(of_active(warp, read(warp)) for read in reads), strict=True))
        open_ = {x: mbarrier_at(warp, "shared", x[0]) for x in dict.fromkeys(asked)}
        timeouts = warp.gpu.timeouts
        while True:
            for key, barrier in list(open_.items()):
                if (barrier.phase ^ key[1]) & 1:
                    warp.acquire(open_.pop(key).completed_clock)
            if not open_ or warp.gpu.timeouts != timeouts:
                break
            yield next(iter(open_.values()))
        is_complete = flags_of(warp.active)
        if open_:
            is_complete = is_complete.copy()
            is_complete[lanes_of(warp.active)] = [x not in open_ for x in asked]
        write(warp, is_complete)

    return run
