"""`ldmatrix`, `stmatrix` and `mma.sync`, with the layouts of fragments that wgmma shares.

In every layout, lane l holds part of row l / 4 of a block of 8 rows, and the four lanes of a row
hold its elements in order.
"""

import re

import numpy as np

from jax_gpumem._simulator import memory
from jax_gpumem._simulator.decoding import Instruction, Run, as_list, instruction
from jax_gpumem._simulator.dtypes import DTYPES, INTEGERS, opaque
from jax_gpumem._simulator.faults import Fault
from jax_gpumem._simulator.lanes import ALL_LANES, WARP_SIZE
from jax_gpumem._simulator.regions import CHUNK
from jax_gpumem._simulator.warp import Warp

_TF32_BITS = np.uint32(0xFFFFE000)


def check_whole_warp(warp: Warp) -> None:
    if warp.active != ALL_LANES:
        raise Fault(f"it needs all 32 lanes, but the warp has only {warp.active:#010x}")


def shape_of(op: Instruction) -> tuple[int, int, int]:
    """Takes a modifier such as `m16n8k16`."""
    for modifier in op.modifiers:
        if match := re.fullmatch(r"m(\d+)n(\d+)k(\d+)", modifier):
            op.need(modifier)
            return int(match[1]), int(match[2]), int(match[3])
    raise op.unsupported()


def as_multiplied(bits: np.ndarray, type_: str) -> np.ndarray:
    """The values that tensor cores see in those bits, in float64, which holds their products."""
    if type_ == "tf32":
        bits = bits.view(np.uint32) & _TF32_BITS
    return bits.view(DTYPES[type_]).astype(np.float64)


def operand_matrix(registers: np.ndarray, type_: str, rows: int) -> np.ndarray:
    """A or B transposed, from a stack of registers. They go down the rows first, then along K."""
    blocks = as_multiplied(registers, type_).reshape(len(registers) * 8 // rows, rows, -1)
    return blocks.transpose(1, 0, 2).reshape(rows, -1)


def accumulated(
    product: np.ndarray, addends: np.ndarray | None, type_: str, *, saturates: bool = False
) -> np.ndarray:
    """The stack of registers that holds `product` plus `addends`, which are such a stack.

    Each block of 8 by 8 gives a lane two columns, and the blocks go down the rows first.
    """
    blocks = product.reshape(len(product) // 8, 8, -1, 4, 2)
    if type_ == "f16":  # Both columns are in one register.
        sums = blocks.transpose(2, 0, 1, 3, 4).reshape(-1, 2 * WARP_SIZE)
    else:
        sums = blocks.transpose(2, 0, 4, 1, 3).reshape(-1, WARP_SIZE)
    if addends is not None:
        sums = sums + addends.view(DTYPES[type_])
    result = rounded(sums, type_, saturates=saturates)
    return result.view(np.uint32) if type_ == "f16" else result


def rounded(sums: np.ndarray, type_: str, *, saturates: bool) -> np.ndarray:
    """Narrows float64 sums to an accumulator's type."""
    if type_ in INTEGERS:
        sums = (sums.clip(-(2**31), 2**31 - 1) if saturates else sums).astype(np.int64)
    return sums.astype(DTYPES[type_])


def register_type(type_: str) -> str:
    """That of the registers of a fragment."""
    return type_ if type_ in ("f32", "f64", "s32") else "b32"


@instruction("mma", aligned=True)
def _multiply(op: Instruction) -> Run:
    op.need("row")
    op.need("col")
    (rows, columns, _), saturates = shape_of(op), op.has("satfinite")
    result_type, a_type, b_type, addend_type = types = [op.type() for _ in range(4)]
    if result_type != addend_type or (rows == 8 and a_type == "f16"):
        raise op.unsupported()
    writes = op.targets(op.operands[0], register_type(result_type))
    reads = list(map(op.sources, op.operands[1:], map(register_type, types[1:])))

    def run(warp: Warp) -> None:
        check_whole_warp(warp)
        a, b, addends = (np.array([read(warp) for read in fragment]) for fragment in reads)
        product = operand_matrix(a, a_type, rows) @ operand_matrix(b, b_type, columns).T
        sums = accumulated(product, addends, result_type, saturates=saturates)
        for write, values in zip(writes, sums, strict=True):
            write(warp, values)

    return run


def _transposed(registers: np.ndarray) -> np.ndarray:
    """Each register of the stack is a matrix of 8 by 8 16-bit elements."""
    matrices = registers.view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1)
    return matrices.ravel().view(np.uint32).reshape(-1, WARP_SIZE)


@instruction("ldmatrix", "stmatrix", aligned=True)
def _move_matrices(op: Instruction) -> Run:
    """Lane l gives the address of row l % 8 of matrix l / 8."""
    for choices in (["m8n8"], ["b16"], ["x1", "x2", "x4"]):
        op.need(*choices)
    is_load, transposes = op.name == "ldmatrix", op.has("trans")
    registers, place = op.operands if is_load else op.operands[::-1]
    address, count = op.address(place, op.space()), len(as_list(registers))
    lanes = 2 ** (8 * count) - 1
    writes = op.targets(registers, "b32") if is_load else []
    reads = op.sources(registers, "b32")

    def load(warp: Warp) -> None:
        check_whole_warp(warp)
        rows = memory.load(warp, "shared", address(warp), CHUNK, lanes)
        matrices = rows.view(np.uint32).reshape(-1, WARP_SIZE)
        for write, values in zip(
            writes, _transposed(matrices) if transposes else matrices, strict=False
        ):
            write(warp, values)

    def store(warp: Warp) -> None:
        check_whole_warp(warp)
        matrices = np.array([read(warp) for read in reads])
        rows = (_transposed(matrices) if transposes else matrices).ravel().view(opaque(CHUNK))
        memory.store(warp, "shared", address(warp), rows, lanes)

    return load if is_load else store


@instruction("movmatrix.sync.aligned.m8n8.trans.b16", aligned=True)
def _transpose(op: Instruction) -> Run:
    return op.elementwise(lambda x: _transposed(np.ascontiguousarray(x))[0], "b32")
