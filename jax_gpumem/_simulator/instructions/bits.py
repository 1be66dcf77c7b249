"""Logic, shifts and bit fields."""

import operator
from collections.abc import Callable

import numpy as np

from jax_gpumem._simulator.decoding import Instruction, Run, instruction
from jax_gpumem._simulator.dtypes import DTYPES
from jax_gpumem._simulator.instructions.integers import lane_by_lane, width_of

_LOGIC: dict[str, Callable[..., np.ndarray]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}
# For each mode of `prmt` and each value of its selector, the selector of the default mode.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}
_NIBBLES = np.arange(0, 16, 4, dtype=np.uint32)


@instruction(*_LOGIC)
def _logic(op: Instruction) -> Run:
    return op.elementwise(_LOGIC[op.name], op.type())


@instruction("cnot")
def _is_zero(op: Instruction) -> Run:
    return op.elementwise(lambda a: (a == 0).astype(a.dtype), op.type())


@instruction("lop3")
def _look_up_table(op: Instruction) -> Run:
    table = op.operands.pop()

    def apply(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        result = np.zeros_like(a)
        for row in (row for row in range(8) if table >> row & 1):
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return op.elementwise(apply, op.type())


@instruction("shl", "shr")
def _shift(op: Instruction) -> Run:
    """A count past the width shifts everything out, in NumPy as in PTX."""
    type_, shift = op.type(), operator.lshift if op.name == "shl" else operator.rshift
    if isinstance(op.operands[2], int) or width_of(type_) == 32:
        return op.elementwise(shift, type_)
    return op.elementwise(
        lambda a, count: shift(a, np.minimum(count, 64).astype(a.dtype)), type_, type_, "u32"
    )


@instruction("shf")
def _funnel_shift(op: Instruction) -> Run:
    is_left, clamps = op.need("l", "r") == "l", op.need("clamp", "wrap") == "clamp"

    def shift(low: np.ndarray, high: np.ndarray, count: np.ndarray) -> np.ndarray:
        count = np.minimum(count, 32) if clamps else count & 31
        return high << count | low >> 32 - count if is_left else low >> count | high << 32 - count

    return op.elementwise(shift, op.type())


@instruction("popc")
def _count_ones(op: Instruction) -> Run:
    return op.elementwise(lambda a: np.bitwise_count(a).astype(np.uint32), "u32", op.type())


@instruction("clz")
def _count_leading_zeros(op: Instruction) -> Run:
    type_ = op.type()
    return lane_by_lane(op, lambda a: width_of(type_) - a.bit_length(), "u32", type_)


@instruction("bfind")
def _find_top_bit(op: Instruction) -> Run:
    as_shift, type_ = op.has("shiftamt"), op.type()

    def find(a: int) -> int:
        length = (~a if a < 0 else a).bit_length()
        return width_of(type_) - length if as_shift and length else length - 1

    return lane_by_lane(op, find, "u32", type_)


@instruction("fns")
def _find_nth_set_bit(op: Instruction) -> Run:
    def find(mask: int, base: int, offset: int) -> int:
        if not offset:
            return base if mask >> base & 1 else -1
        places = range(base, 32) if offset > 0 else range(min(base, 31), -1, -1)
        found = [place for place in places if mask >> place & 1]
        return found[abs(offset) - 1] if abs(offset) <= len(found) else -1

    return lane_by_lane(op, find, op.type(), "b32", "u32", "s32")


@instruction("brev")
def _reverse(op: Instruction) -> Run:
    type_ = op.type()
    digits = f"0{width_of(type_)}b"
    return lane_by_lane(op, lambda a: int(format(a, digits)[::-1], 2), type_)


@instruction("bfe")
def _extract_field(op: Instruction) -> Run:
    type_ = op.type()
    dtype, width = DTYPES[type_], width_of(type_)

    def extract(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start, length = start & 0xFF, length & 0xFF
        spare = (width - np.minimum(length, width)).astype(dtype)
        return (a >> np.minimum(start, width).astype(dtype)) << spare >> spare

    return op.elementwise(extract, type_, type_, "u32", "u32")


@instruction("bfi")
def _insert_field(op: Instruction) -> Run:
    def insert(
        field: np.ndarray, a: np.ndarray, start: np.ndarray, length: np.ndarray
    ) -> np.ndarray:
        start, length = (start & 0xFF).astype(a.dtype), (length & 0xFF).astype(a.dtype)
        mask = (1 << length) - 1 << start
        return a & ~mask | field << start & mask

    type_ = op.type()
    return op.elementwise(insert, type_, type_, type_, "u32", "u32")


@instruction("bmsk")
def _mask(op: Instruction) -> Run:
    kept = 31 if op.need("clamp", "wrap") == "wrap" else 2**32 - 1
    return op.elementwise(
        lambda start, width: (1 << (width & kept)) - 1 << (start & kept), op.type()
    )


@instruction("szext")
def _extend(op: Instruction) -> Run:
    wraps, type_ = op.need("clamp", "wrap") == "wrap", op.type()

    def extend(a: np.ndarray, width: np.ndarray) -> np.ndarray:
        spare = (32 - (width & 31 if wraps else np.minimum(width, 32))).astype(a.dtype)
        return a << spare >> spare

    return op.elementwise(extend, type_, type_, "u32")


@instruction("prmt")
def _permute_bytes(op: Instruction) -> Run:
    mode = op.take(*_PERMUTATIONS)

    def permute(a: np.ndarray, b: np.ndarray, selector: np.ndarray) -> np.ndarray:
        if mode:
            selector = np.array(_PERMUTATIONS[mode], np.uint32)[selector & 3]
        picks, both = selector[:, None] >> _NIBBLES, b.astype(np.uint64) << 32 | a
        picked = (both[:, None] >> (picks & 7) * 8).astype(np.int8)
        return np.where(picks & 8, picked >> 7, picked).ravel().view(np.uint32)

    return op.elementwise(permute, op.type())
