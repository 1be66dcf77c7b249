"""Floating-point arithmetic. Approximate instructions give the correctly rounded result."""

import operator
from collections.abc import Callable

import numpy as np

from jax_gpumem._simulator import rounding
from jax_gpumem._simulator.decoding import Instruction, Run, instruction
from jax_gpumem._simulator.dtypes import DTYPES, element_of, unsigned

type Function = Callable[..., np.ndarray]

FLOAT_TYPES = "f64", "f32", "f16", "bf16", "f32x2", "f16x2", "bf16x2"
_EXACT: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
}
_APPROXIMATE: dict[str, Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
# A float64 with these low bits lies midway between two float32 numbers.
_MIDWAY, _LOST_BITS = 1 << 28, np.uint64(2**29 - 1)


def _run(op: Instruction, function: Function, type_: str) -> Run:
    """Applies the modifiers that all arithmetic has. `function` keeps its operands' dtype."""
    element = DTYPES[element_of(type_)]
    steps: list[Function] = []
    if op.has("ftz"):
        unflushed = function

        def function(*values: np.ndarray) -> np.ndarray:
            return unflushed(*(rounding.flushed(x, element) for x in values))

        steps.append(lambda x: rounding.flushed(x, element))
    steps += [rounding.saturated] * op.has("sat") + [rounding.rectified] * op.has("relu")
    if not steps and element == DTYPES[type_]:
        return op.elementwise(function, type_)

    def apply(*values: np.ndarray) -> np.ndarray:
        result = function(*(np.ascontiguousarray(x).view(element) for x in values))
        for step in steps:
            result = step(result)
        return result.view(DTYPES[type_])

    return op.elementwise(apply, type_)


def _through_float64(function: Function, element: str) -> Function:
    dtype = DTYPES[element]
    # NumPy narrows to bfloat16 by way of float32, and so rounds twice.
    narrow = rounding.narrowing(element, "rn") if element == "bf16" else lambda x: x.astype(dtype)
    return lambda *values: narrow(function(*(x.astype(np.float64) for x in values)))


@instruction(*_EXACT, types=FLOAT_TYPES)
def _exact(op: Instruction) -> Run:
    op.ignore("approx", "full")
    mode = op.take(*rounding.MODES) or "rn"
    return _run(op, rounding.directed(_EXACT[op.name], mode), op.type())


@instruction(*_APPROXIMATE, types=FLOAT_TYPES)
def _approximate(op: Instruction) -> Run:
    op.need("approx")
    type_ = op.type()
    return _run(op, _through_float64(_APPROXIMATE[op.name], element_of(type_)), type_)


@instruction("fma", "mad", types=FLOAT_TYPES)
def _fused_multiply_add(op: Instruction) -> Run:
    mode, type_ = op.need(*rounding.MODES), op.type()
    element = element_of(type_)
    function: Function
    if element == "f64":
        function = rounding.fma64
    elif element != "f32":
        function = _through_float64(lambda a, b, c: rounding.sum_to_odd(a * b, c), element)
    elif mode == "rn":
        function = _fma32
    else:  # Two roundings in one direction are as good as one.
        function = _through_float64(lambda a, b, c: a * b + c, element)
    return _run(op, rounding.directed(function, mode), type_)


def _fma32(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)
    total = product + addend
    if _MIDWAY in (total.view(np.uint64) & _LOST_BITS).tolist():
        total = rounding.sum_to_odd(product, addend)
    return total.astype(np.float32)


@instruction("abs", "neg", types=FLOAT_TYPES)
def _sign(op: Instruction) -> Run:
    return _run(op, np.abs if op.name == "abs" else np.negative, op.type())


@instruction("copysign")
def _copy_sign(op: Instruction) -> Run:
    return op.elementwise(lambda sign, x: np.copysign(x, sign), op.type())


def extreme(a: np.ndarray, b: np.ndarray, *, is_max: bool, keeps_nan: bool = False) -> np.ndarray:
    """Zeros are ordered by their signs. A NaN loses to a number, unless it is kept."""
    first_wins = (a > b if is_max else a < b) | (a != a if keeps_nan else b != b)
    result = np.where(first_wins, a, b)
    if np.count_nonzero(tied := a == b):
        x, y = a.view(unsigned(a.dtype)), b.view(unsigned(b.dtype))
        result = np.where(tied, (x & y if is_max else x | y).view(a.dtype), result)
    return result


@instruction("min", "max", types=FLOAT_TYPES)
def _extreme(op: Instruction) -> Run:
    is_max, keeps_nan = op.name == "max", op.has("NaN")
    of_magnitudes, multiplies_signs = op.has("abs"), op.has("xorsign")

    def pick(*values: np.ndarray) -> np.ndarray:
        result, *others = map(np.abs, values) if of_magnitudes else values
        for other in others:
            result = extreme(result, other, is_max=is_max, keeps_nan=keeps_nan)
        if multiplies_signs:
            result = np.where(np.signbit(values[0]) ^ np.signbit(values[1]), -result, result)
        return result

    return _run(op, pick, op.type())


@instruction("testp")
def _classify(op: Instruction) -> Run:
    def is_subnormal(x: np.ndarray) -> np.ndarray:
        return (x != 0) & (rounding.flushed(x, x.dtype) == 0)

    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: x == x,
        "notanumber": np.isnan,
        "normal": lambda x: np.isfinite(x) & ~is_subnormal(x),  # PTX counts zero as normal.
        "subnormal": is_subnormal,
    }
    return op.elementwise(tests[op.need(*tests)], "pred", op.type())
