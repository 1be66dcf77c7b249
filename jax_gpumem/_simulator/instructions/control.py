"""Branches, calls and exits."""

from collections.abc import Callable

import numpy as np

from jax_gpumem._simulator import addresses, system_calls
from jax_gpumem._simulator.decoding import Instruction, Run, instruction
from jax_gpumem._simulator.faults import Fault, lacking
from jax_gpumem._simulator.lanes import lanes_of, mask_of
from jax_gpumem._simulator.ptx import Function, Register, Variable
from jax_gpumem._simulator.warp import Frame, Path, Warp

_MAX_CALL_DEPTH = 1000


def lanes_by_value(warp: Warp, values: np.ndarray) -> dict[int, int]:
    """For each value that an active lane has, the mask of those that have it."""
    distinct = dict.fromkeys(values.take(lanes_of(warp.active)).tolist())
    if len(distinct) == 1:
        return dict.fromkeys(distinct, warp.active)
    return {value: mask_of(values == value) & warp.active for value in distinct}


@instruction("bra")
def _branch(op: Instruction) -> Run:
    op.ignore("uni")
    target = op.find(op.operands[0])
    return lambda warp: target


@instruction("brx.idx")
def _branch_by_index(op: Instruction) -> Run:
    op.ignore("uni")
    index, targets = op.source(op.operands[0], "u32"), list(map(op.find, op.find(op.operands[1])))

    def run(warp: Warp) -> list[Path]:
        ways = lanes_by_value(warp, index(warp))
        if max(ways) >= len(targets):
            raise Fault(f"a branch has {len(targets)} targets, and the index {max(ways)}")
        return [Path(warp.frame, targets[i], lanes) for i, lanes in ways.items()]

    return run


@instruction("call")
def _call(op: Instruction) -> Run:
    op.ignore("uni")
    returned = op.operands.pop(0) if isinstance(op.operands[0], list) else []
    name, passed = op.operands[0], op.operands[1] if len(op.operands) > 1 else []
    results, arguments = list(map(op.find, returned)), list(map(op.find, passed))
    if not all(isinstance(x, Variable) for x in (*results, *arguments)):
        raise lacking("calls that pass registers")
    if not isinstance(op.find(name), Function | Register):
        return system_calls.decode(op, name, arguments, results)
    callee, offsets = op.source(name, "s64"), op.program.offsets

    def copier(
        sources: list[Variable], source_frame: Frame, targets: list[Variable], target_frame: Frame
    ) -> Callable[[Warp], None]:
        def copy(warp: Warp) -> None:
            lanes, stack = lanes_of(warp.active), warp.stack
            for source, target in zip(sources, targets, strict=True):
                to = stack.bytes_at(target_frame.start + offsets[target], target.size, lanes)
                at = stack.bytes_at(source_frame.start + offsets[source], target.size, lanes)
                stack.data[to] = stack.data[at]

        return copy

    def enter(warp: Warp, address: int, lanes: int) -> Path:
        index = address - addresses.start_of(addresses.FUNCTIONS)
        if not 0 < index < len(op.program.functions):
            raise Fault(f"a call of the address {address:#x}, where there is no function")
        if len(warp.frame.calls) == _MAX_CALL_DEPTH:
            raise Fault(f"the stack overflows, with {_MAX_CALL_DEPTH} calls")
        function = op.program.functions[index]
        frame = Frame(warp, function, Path(warp.frame, warp.at, lanes))
        warp.activate(lanes)
        copier(arguments, warp.frame, function.parameters, frame)(warp)
        frame.on_return = copier(function.results, frame, results, warp.frame)
        return Path(frame, 0, lanes)

    return lambda warp: [enter(warp, *way) for way in lanes_by_value(warp, callee(warp)).items()]


@instruction("ret", "exit")
def _return(op: Instruction) -> Run:
    op.ignore("uni")

    def run(warp: Warp) -> list[Path]:
        frame = warp.frame
        if op.name == "exit" or frame.caller is None or frame.on_return is None:
            warp.exit()
            return []
        frame.on_return(warp)
        return [Path(frame.caller.frame, frame.caller.at + 1, warp.active)]

    return run


@instruction("trap", "brkpt")
def _trap(op: Instruction) -> Run:
    def run(warp: Warp) -> None:
        raise Fault(f"it ran {op.name}", lane=int(lanes_of(warp.active)[0]))

    return run
