"""Integer arithmetic."""

import operator
from collections.abc import Callable

import numpy as np

from jax_gpumem._simulator.decoding import Instruction, Run, instruction
from jax_gpumem._simulator.dtypes import DTYPES, INTEGERS, element_of, unpacked, unsigned
from jax_gpumem._simulator.lanes import flags_of, in_every_lane
from jax_gpumem._simulator.ptx import Register
from jax_gpumem._simulator.warp import Warp

_PAIRS = "s16x2", "u16x2"
_CARRY = Register("CC.CF", np.dtype(bool))
_HALF, _LOW_HALF = (in_every_lane(x, DTYPES["u64"]) for x in (32, 2**32 - 1))


def width_of(type_: str) -> int:
    return 8 * DTYPES[type_].itemsize


def lane_by_lane(op: Instruction, function: Callable[..., int], result: str, *types: str) -> Run:
    """As `elementwise`, for a function of Python's integers. The result wraps round."""
    dtype, mask = DTYPES[result], 2 ** width_of(result) - 1

    def apply(*values: np.ndarray) -> np.ndarray:
        results = map(function, *(x.tolist() for x in values))
        return np.array([x & mask for x in results], unsigned(dtype)).view(dtype)

    return op.elementwise(apply, result, *types)


def _signless(type_: str) -> str:
    """Registers are unsigned, so this saves a view where the sign makes no difference."""
    return f"u{type_[1:]}"


def _clamped(value: int) -> int:
    return min(max(value, -(2**31)), 2**31 - 1)


def _in_pairs(op: Instruction, function: Callable[..., np.ndarray], type_: str) -> Run:
    element = DTYPES[element_of(type_)]
    return op.elementwise(
        lambda *xs: function(*(unpacked(x, element) for x in xs)).ravel().view(np.uint32), type_
    )


@instruction("add", "sub", "addc", "subc", types=(*INTEGERS, *_PAIRS))
def _add(op: Instruction) -> Run:
    type_ = op.type()
    function = operator.add if op.name.startswith("add") else operator.sub
    if op.name.endswith("c") or "cc" in op.modifiers:
        sign = function(0, 1)
        return _with_carry(op, lambda a, b, carry: a + sign * (b + carry), _signless(type_))
    if op.has("sat"):
        return lane_by_lane(op, lambda a, b: _clamped(function(a, b)), type_)
    if type_ in _PAIRS:
        return _in_pairs(op, function, type_)
    return op.elementwise(function, _signless(type_))


def _with_carry(op: Instruction, function: Callable[..., int], type_: str) -> Run:
    """`function` takes the operands and the carry, and gives a sum that has not wrapped round."""
    takes_carry, sets_carry, limit = op.name.endswith("c"), op.has("cc"), 2 ** width_of(type_)
    write = op.target(op.operands[0], _signless(type_))
    reads = [op.source(x, type_) for x in op.operands[1:]]

    def run(warp: Warp) -> None:
        carry = warp.registers[_CARRY]
        inputs = *(read(warp) for read in reads), carry & takes_carry
        sums = list(map(function, *(x.tolist() for x in inputs)))
        write(warp, np.array([x % limit for x in sums], unsigned(DTYPES[type_])))
        if sets_carry:
            overflows = [not 0 <= x < limit for x in sums]
            warp.registers[_CARRY] = np.where(flags_of(warp.active), overflows, carry)

    return run


@instruction("mul", "mad", "madc", types=INTEGERS)
def _multiply(op: Instruction) -> Run:
    half, type_ = op.need("lo", "hi", "wide"), op.type()
    width = width_of(type_)
    shift, limit = width if half == "hi" else 0, 2**width
    if op.name == "madc" or "cc" in op.modifiers:
        return _with_carry(
            op, lambda a, b, c, carry: (a * b >> shift) % limit + c % limit + carry, type_
        )
    if op.has("sat"):
        return lane_by_lane(op, lambda a, b, c: _clamped((a * b >> shift) + c), type_)
    if half == "lo":
        low = operator.mul if op.name == "mul" else lambda a, b, c: a * b + c
        return op.elementwise(low, _signless(type_))
    if op.name == "mul" and type_ == "u64":
        return op.elementwise(_high_product, type_)
    if width == 64:
        return lane_by_lane(op, lambda a, b, c=0: (a * b >> shift) + c, type_)
    wide_type = f"{type_[0]}{2 * width}"
    result = wide_type if half == "wide" else type_
    wide, narrow = DTYPES[wide_type], DTYPES[result]

    def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        whole = a.astype(wide) * b.astype(wide)
        return (whole >> shift).astype(narrow) if shift else whole

    if op.name == "mul":
        return op.elementwise(product, result, type_, type_)
    return op.elementwise(lambda a, b, c: product(a, b) + c, result, type_, type_, result)


def _high_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of uint64. Every division by a constant is one of these, so it is worth keeping in NumPy."""
    a_low, a_high, b_low, b_high = a & _LOW_HALF, a >> _HALF, b & _LOW_HALF, b >> _HALF
    middle = a_high * b_low + (a_low * b_low >> _HALF)
    return a_high * b_high + (middle >> _HALF) + (a_low * b_high + (middle & _LOW_HALF) >> _HALF)


@instruction("mul24", "mad24")
def _multiply_24_bits(op: Instruction) -> Run:
    shift, type_ = 16 if op.need("lo", "hi") == "hi" else 0, op.type()
    sign = 2**23 if type_ == "s32" else 0

    def multiply(a: int, b: int, c: int = 0) -> int:
        a, b = (((x & 0xFFFFFF) ^ sign) - sign for x in (a, b))
        return (a * b >> shift) + c

    return lane_by_lane(op, multiply, type_)


@instruction("div", "rem", types=INTEGERS)
def _divide(op: Instruction) -> Run:
    """Both round towards zero. PTX leaves the result of a division by zero open."""
    return op.elementwise(
        np.fmod if op.name == "rem" else lambda a, b: (a - np.fmod(a, b)) // b, op.type()
    )


@instruction("abs", "neg", types=INTEGERS)
def _sign(op: Instruction) -> Run:
    return op.elementwise(np.abs if op.name == "abs" else np.negative, op.type())


@instruction("min", "max", types=(*INTEGERS, *_PAIRS))
def _extreme(op: Instruction) -> Run:
    type_, pick = op.type(), np.minimum if op.name == "min" else np.maximum
    function = (lambda a, b: np.maximum(pick(a, b), 0)) if op.has("relu") else pick
    return _in_pairs(op, function, type_) if type_ in _PAIRS else op.elementwise(function, type_)


@instruction("sad")
def _absolute_difference(op: Instruction) -> Run:
    return op.elementwise(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, op.type())


@instruction("vabsdiff4.u32.u32.u32")
def _absolute_differences_of_bytes(op: Instruction) -> Run:
    adds = op.has("add")

    def apply(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        a, b = unpacked(a, DTYPES["u8"]), unpacked(b, DTYPES["u8"])
        distances = np.maximum(a, b) - np.minimum(a, b)
        return distances.sum(axis=1, dtype=c.dtype) + c if adds else distances.ravel().view(c.dtype)

    return op.elementwise(apply, "u32")


@instruction("dp4a", "dp2a")
def _dot_product(op: Instruction) -> Run:
    halves = {"lo": slice(2), "hi": slice(2, 4)}
    used = halves[op.need(*halves)] if op.name == "dp2a" else slice(4)
    left = DTYPES[f"{op.type()[0]}{16 if op.name == 'dp2a' else 8}"]
    right = DTYPES[f"{op.type()[0]}8"]

    def dot(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        products = unpacked(a, left).astype(np.int64) * unpacked(b, right)[:, used]
        return products.sum(axis=1).astype(np.uint32) + c

    return op.elementwise(dot, "u32")
