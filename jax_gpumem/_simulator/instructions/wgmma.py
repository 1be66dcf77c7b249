"""Hopper's warpgroup matrix multiply. Each warp computes its own 16 rows."""

from collections.abc import Callable

import numpy as np

from jax_gpumem._simulator.decoding import Instruction, Run, instruction, no_effect
from jax_gpumem._simulator.dtypes import DTYPES, INTEGERS
from jax_gpumem._simulator.faults import Fault, lacking
from jax_gpumem._simulator.instructions import matrices
from jax_gpumem._simulator.instructions.async_copies import group_instruction
from jax_gpumem._simulator.matrix_layouts import Layout, read_matrix
from jax_gpumem._simulator.operands import Operand
from jax_gpumem._simulator.transfers import Groups, Transfer
from jax_gpumem._simulator.warp import Warp

_WARPS, _ROWS_IN_WARP = 4, 16
# By a descriptor's top two bits.
_SWIZZLES = 0, 128, 64, 32


class _Wgmmas(Groups):
    def __init__(self, warp: Warp) -> None:
        super().__init__(warp)
        if warp.index // _WARPS >= len(warp.cluster.warps) // len(warp.cluster.ctas) // _WARPS:
            raise Fault("wgmma needs all four warps of a warpgroup")


@instruction("wgmma.fence", aligned=True)
def _fence(op: Instruction) -> Run:
    return no_effect


@instruction("wgmma.commit_group", "wgmma.wait_group", aligned=True)
def _group(op: Instruction) -> Run:
    return group_instruction(op, _Wgmmas)


def _operand(
    op: Instruction, operand: Operand, type_: str, is_mn_major: int
) -> Callable[[Transfer, range], np.ndarray]:
    """Reads some rows of M or N by all of K, from registers or through a descriptor."""
    if isinstance(operand, list):
        reads = op.sources(operand, "b32")
        return lambda transfer, rows: matrices.operand_matrix(
            np.array([read(transfer.warp) for read in reads]), type_, len(rows)
        )
    read_descriptor = op.uniform(operand, "u64")

    def read(transfer: Transfer, rows: range) -> np.ndarray:
        descriptor = read_descriptor(transfer.warp)
        if descriptor >> 49 & 7:
            raise lacking("matrix descriptors with a base offset")
        layout = Layout.of(descriptor, _SWIZZLES[descriptor >> 62], is_mn_major=bool(is_mn_major))
        shared = transfer.warp.cta.shared
        bits = read_matrix(transfer, shared, layout, rows, DTYPES[type_].itemsize)
        return matrices.as_multiplied(bits, type_)

    return read


@instruction("wgmma.mma_async", aligned=True)
def _multiply(op: Instruction) -> Run:
    (_, width, _), saturates = matrices.shape_of(op), op.has("satfinite")
    result_type, a_type, b_type = (op.type() for _ in range(3))
    results, a, b, adds, *immediates = op.operands
    a_sign, b_sign, *orders = (1, 1) if result_type in INTEGERS else immediates
    a_order, b_order = [0, 0, *orders][-2:]  # An A in registers has none.
    read_a, read_b = _operand(op, a, a_type, a_order), _operand(op, b, b_type, b_order)
    read_adds = op.source(adds, "pred")
    registers = {op.register(x): row for row, x in enumerate(results)}
    dtype = DTYPES[matrices.register_type(result_type)]

    def run(warp: Warp) -> None:
        matrices.check_whole_warp(warp)
        transfer, first = Transfer(warp, "wgmma"), warp.index % _WARPS * _ROWS_IN_WARP
        left = read_a(transfer, range(first, first + _ROWS_IN_WARP))
        product = (left if a_sign == b_sign else -left) @ read_b(transfer, range(width)).T
        addends = warp.registers.peek(registers, dtype) if read_adds(warp)[0] else None
        sums = matrices.accumulated(product, addends, result_type, saturates=saturates)
        warp.registers.promise(transfer, registers, sums)
        warp.state(_Wgmmas).add(transfer)

    return run
