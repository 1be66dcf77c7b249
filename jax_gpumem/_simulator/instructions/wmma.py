"""The instructions behind `nvcuda::wmma`.

PTX does not say which thread holds which element. Here the lanes hold a matrix row after row, and
start again if their fragments have room to spare.
"""

import numpy as np

from jax_gpumem._simulator import memory
from jax_gpumem._simulator.decoding import Instruction, Read, Run, Write, instruction
from jax_gpumem._simulator.dtypes import DTYPES, opaque
from jax_gpumem._simulator.instructions import matrices
from jax_gpumem._simulator.lanes import ALL_LANES, WARP_SIZE
from jax_gpumem._simulator.operands import Operand
from jax_gpumem._simulator.warp import Warp


class _Fragment:
    def __init__(self, op: Instruction, registers: Operand, type_: str) -> None:
        self.dtype, held_in = DTYPES[type_], matrices.register_type(type_)
        self._word = DTYPES[held_in]
        self._reads: list[Read] = op.sources(registers, held_in)
        self._writes: list[Write] = op.targets(registers, held_in)
        self.length = len(self._reads) * self._word.itemsize // self.dtype.itemsize

    def read(self, warp: Warp) -> np.ndarray:
        """A row for each lane."""
        matrices.check_whole_warp(warp)
        return np.array([read(warp) for read in self._reads]).T.copy().view(self.dtype)

    def write(self, warp: Warp, elements: np.ndarray) -> None:
        matrices.check_whole_warp(warp)
        words = np.ascontiguousarray(elements).view(self._word).reshape(WARP_SIZE, -1)
        for write, column in zip(self._writes, words.T, strict=True):
            write(warp, column)


@instruction("wmma.load", "wmma.store", aligned=True)
def _move(op: Instruction) -> Run:
    m, n, k = matrices.shape_of(op)
    shapes = {"a": (m, k), "b": (k, n), "c": (m, n), "d": (m, n)}
    (rows, columns), by_rows = shapes[op.need(*shapes)], op.need("row", "col") == "row"
    is_load, space = op.name == "wmma.load", op.space()
    first, second, stride = [*op.operands, columns if by_rows else rows][:3]
    registers, place = (first, second) if is_load else (second, first)
    fragment = _Fragment(op, registers, op.type())
    address, read_stride, size = (
        op.address(place, space),
        op.uniform(stride),
        fragment.dtype.itemsize,
    )
    held = np.arange(WARP_SIZE * fragment.length).reshape(WARP_SIZE, -1).T % (rows * columns)
    outer, inner = np.divmod(held, columns)[:: 1 if by_rows else -1]

    def run(warp: Warp) -> None:
        places = address(warp) + (outer * read_stride(warp) + inner) * size
        if is_load:
            loaded = [memory.load(warp, space, x, size, ALL_LANES) for x in places]
            fragment.write(warp, np.array(loaded).T)
            return
        for its_places, values in zip(places, fragment.read(warp).T, strict=True):
            memory.store(warp, space, its_places, values.view(opaque(size)), ALL_LANES)

    return run


@instruction("wmma.mma", aligned=True)
def _multiply(op: Instruction) -> Run:
    op.ignore("row", "col", "rn")
    (m, n, k), saturates = matrices.shape_of(op), op.has("satfinite")
    types = [op.type(), op.type()]
    # For float16 operands, the opcode names only the accumulators' types.
    types = [*types, op.type(), op.type()] if op.modifiers else [types[0], "f16", "f16", types[1]]
    result, *fragments = (_Fragment(op, *x) for x in zip(op.operands, types, strict=True))

    def run(warp: Warp) -> None:
        a, b, c = (
            matrices.as_multiplied(fragment.read(warp).ravel()[: rows * columns], type_).reshape(
                rows, -1
            )
            for fragment, type_, (rows, columns) in zip(
                fragments, types[1:], ((m, k), (k, n), (m, n)), strict=True
            )
        )
        result.write(warp, matrices.rounded(a @ b + c, types[0], saturates=saturates))

    return run
