"""Cluster launch control, by which a running cluster takes over one that has yet to start."""

import numpy as np

from jax_gpumem._simulator import addresses
from jax_gpumem._simulator.decoding import Instruction, Run, instruction
from jax_gpumem._simulator.dtypes import opaque, unpacked
from jax_gpumem._simulator.faults import Fault
from jax_gpumem._simulator.instructions.bulk_copies import ON_MBARRIER, for_each_lane
from jax_gpumem._simulator.instructions.mbarriers import mbarrier_at
from jax_gpumem._simulator.lanes import lanes_of
from jax_gpumem._simulator.machine import Cta, Gpu
from jax_gpumem._simulator.memory import shared_span
from jax_gpumem._simulator.transfers import Transfer
from jax_gpumem._simulator.warp import Warp

# A response is opaque. The simulator's is one of these words, and then a block's index.
_SUCCESS, _FAILURE = 0x600D_C1C0, 0xBAD0_C1C0
_RESPONSE_BYTES = 16
_QUERIES = [f"get_first_ctaid{axis}" for axis in ("", "::x", "::y", "::z")]


class _Observations:
    def __init__(self, cta: Cta) -> None:
        self.has_seen_failure = False


def _cancel(gpu: Gpu) -> np.ndarray:
    """The manual promises no order, nor that all the work is taken once a request fails.

    So this takes clusters from the middle of the queue, and leaves the last one to start.
    """
    words = [_FAILURE, 0, 0, 0]
    if middle := len(gpu.unlaunched) // 2:
        words = [_SUCCESS, *gpu.unlaunched[middle]]
        del gpu.unlaunched[middle]
    return np.array(words, np.uint32).view(opaque(_RESPONSE_BYTES))


@instruction("clusterlaunchcontrol.try_cancel.async")
def _try_cancel(op: Instruction) -> Run:
    op.need(ON_MBARRIER)
    op.need("b128")
    space, is_multicast = op.space(), op.has("multicast::cluster::all")
    reads = [op.address(operand, space) for operand in op.operands]

    def start(warp: Warp, lane: int) -> None:
        if warp.cta.state(_Observations).has_seen_failure:
            raise Fault("a block tries to cancel a cluster after it has seen a request fail")
        address, barrier = (int(read(warp)[lane]) for read in reads)
        _, offset = shared_span(warp, "shared", address, _RESPONSE_BYTES, _RESPONSE_BYTES)
        mbarrier_at(warp, "shared", barrier)
        response = _cancel(warp.gpu)
        for cta in warp.cluster.ctas if is_multicast else [warp.cta]:
            transfer, place = Transfer(warp, "try_cancel"), addresses.in_cta(barrier, cta.rank)
            signalled = mbarrier_at(warp, "shared::cluster", place)
            cta.shared.start_write(transfer, np.array([offset // _RESPONSE_BYTES]), response)
            signalled.credit(transfer, _RESPONSE_BYTES)
            warp.gpu.in_flight.append(transfer)

    return for_each_lane(start)


def _words_of(warp: Warp, responses: np.ndarray) -> tuple[np.ndarray, bool]:
    """Each word of the lanes' responses, and whether an active lane's is a failure."""
    words = unpacked(responses, np.dtype(np.uint32)).T
    outcomes = set(words[0].take(lanes_of(warp.active)).tolist())
    if not outcomes <= {_SUCCESS, _FAILURE}:
        raise Fault("query_cancel is given something that is not a response to try_cancel")
    return words, _FAILURE in outcomes


@instruction("clusterlaunchcontrol.query_cancel.is_canceled.pred.b128")
def _is_canceled(op: Instruction) -> Run:
    write, read = op.target(op.operands[0], "pred"), op.source(op.operands[1], "b128")

    def run(warp: Warp) -> None:
        words, has_failed = _words_of(warp, read(warp))
        warp.cta.state(_Observations).has_seen_failure |= has_failed
        write(warp, words[0] == _SUCCESS)

    return run


@instruction("clusterlaunchcontrol.query_cancel")
def _first_block(op: Instruction) -> Run:
    axis = _QUERIES.index(op.need(*_QUERIES))
    op.ignore("v4", "b32", "b128")
    writes, read = op.targets(op.operands[0], "b32"), op.source(op.operands[1], "b128")
    chosen = [axis] if axis else [1, 2, 3, 0]  # A vector's last element is unspecified.

    def run(warp: Warp) -> None:
        words, has_failed = _words_of(warp, read(warp))
        if has_failed:
            raise Fault("get_first_ctaid is given the response to a request that failed")
        for write, values in zip(writes, words[chosen], strict=True):
            write(warp, values)

    return run
