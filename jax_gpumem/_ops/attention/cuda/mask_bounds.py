"""Bounds a mask over a block of scores, by interval arithmetic on its jaxpr.

The kernels skip a block in which nothing can be visible, and do not mask one in which everything
must be. Bounds may be loose, which costs time only. A NaN bound says that a float may be anything.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gpumem._core.graph import Program, Value


class Range(NamedTuple):
    """For a boolean, `low` is whether it must hold and `high` whether it may."""

    low: Any
    high: Any

    @property
    def is_point(self) -> bool:
        return self.low is self.high


def bounds_of(jaxpr: Any, inputs: Sequence[Range]) -> Range:
    """Of the result of a function of scalars."""
    program = Program(jaxpr)
    ranges = dict(zip(program.inputs, inputs, strict=True))
    for value in program.values[len(inputs) :]:
        arguments = [ranges[x] for x in value.arguments]
        if all(x.is_point for x in arguments):
            point = value.compute([x.low for x in arguments])
            ranges[value] = Range(point, point)
        else:
            ranges[value] = _bound(value, arguments) or _anything(value.aval.dtype)
    return ranges[program.outputs[0]]


def ranges_by_block(x: jax.Array, block: Sequence[int]) -> Range:
    """The least and the greatest element in each block of an array."""
    sizes = [min(size, length) for size, length in zip(block, x.shape, strict=True)]
    x = jnp.pad(x, [(0, -n % size) for n, size in zip(x.shape, sizes, strict=True)], mode="edge")
    x = x.reshape([k for n, size in zip(x.shape, sizes, strict=True) for k in (n // size, size)])
    within = tuple(range(1, x.ndim, 2))
    return Range(x.min(within), x.max(within))


def _bound(value: Value, arguments: list[Range]) -> Range | None:
    name, dtype = value.name or "", np.dtype(value.aval.dtype)
    types = [np.dtype(x.aval.dtype) for x in value.arguments]
    if name == "convert_element_type":
        return _convert(arguments[0], types[0], dtype)
    if name == "select_n":
        return _select(*arguments) if types[0].kind == "b" and len(arguments) == 3 else None
    if len(set(types)) > 1:
        return None
    rules = _ON_BOOLS if dtype.kind == "b" else _ON_INT32 if dtype == np.int32 else {}
    if jnp.issubdtype(dtype, jnp.floating):
        rules = _ON_FLOATS
    if name in _RISING or (name in ("and", "or") and dtype.kind == "b"):
        return Range(*(value.compute(ends) for ends in zip(*arguments, strict=True)))
    return rules[name](*arguments) if name in rules else None


def _anything(dtype: np.dtype) -> Range:
    if dtype.kind == "b":
        return Range(np.False_, np.True_)
    if jnp.issubdtype(dtype, jnp.floating):
        return Range(np.array(np.nan, dtype), np.array(np.nan, dtype))
    return Range(np.array(jnp.iinfo(dtype).min, dtype), np.array(jnp.iinfo(dtype).max, dtype))


def _unless(is_unknown: Any, x: Range) -> Range:
    anything = _anything(np.dtype(x.low.dtype))
    return Range(*(lax.select(is_unknown, *ends) for ends in zip(anything, x, strict=True)))


def _negate(x: Range) -> Range:
    return Range(~x.high, ~x.low)


def _less(x: Range, y: Range) -> Range:
    return Range(lax.lt(x.high, y.low), ~lax.ge(x.low, y.high))


def _at_most(x: Range, y: Range) -> Range:
    return Range(lax.le(x.high, y.low), ~lax.gt(x.low, y.high))


def _equal(x: Range, y: Range) -> Range:
    below, above = _at_most(x, y), _at_most(y, x)
    return Range(below.low & above.low, below.high & above.high)


def _convert(x: Range, source: np.dtype, dtype: np.dtype) -> Range | None:
    if dtype.kind == "b":
        zero = np.zeros((), source)
        return _negate(_equal(x, Range(zero, zero)))
    if not jnp.issubdtype(dtype, jnp.floating) and not np.can_cast(source, dtype):
        return None
    return Range(*(lax.convert_element_type(end, dtype) for end in x))


def _select(which: Range, if_false: Range, if_true: Range) -> Range:
    def end(widest: Callable[..., Any], first: Any, second: Any) -> Any:
        return lax.select(which.low, second, lax.select(which.high, widest(first, second), first))

    return Range(end(lax.min, if_false.low, if_true.low), end(lax.max, if_false.high, if_true.high))


def _add(x: Range, y: Range) -> Range:
    sums = Range(*map(lax.add, x, y))
    low, high = (((a ^ total) & (b ^ total)) < 0 for a, b, total in zip(x, y, sums, strict=True))
    return _unless(low | high, sums)


def _subtract(x: Range, y: Range) -> Range:
    gaps = Range(*map(lax.sub, x, y[::-1]))
    low, high = (((a ^ b) & (a ^ gap)) < 0 for a, b, gap in zip(x, y[::-1], gaps, strict=True))
    return _unless(low | high, gaps)


def _corner_products(x: Range, y: Range) -> Range:
    corners = [lax.mul(a, b) for a in x for b in y]
    return Range(functools.reduce(lax.min, corners), functools.reduce(lax.max, corners))


def _multiply_integers(x: Range, y: Range) -> Range:
    as_floats = (Range(*(lax.convert_element_type(end, np.float32) for end in z)) for z in (x, y))
    low, high = _corner_products(*as_floats)
    return _unless(lax.max(-low, high) > 2.0**30, _corner_products(x, y))


def _multiply_floats(x: Range, y: Range) -> Range:
    # Between infinite corners there may be a zero times an infinity.
    product = _corner_products(x, y)
    return _unless(~lax.is_finite(product.low) | ~lax.is_finite(product.high), product)


def _is_no_divisor(x: Range) -> Any:
    return lax.ne(x.low, x.high) | (x.low <= 0)


def _divide(x: Range, y: Range) -> Range:
    return _unless(_is_no_divisor(y), Range(*(lax.div(end, y.low) for end in x)))


def _remainder(x: Range, y: Range) -> Range:
    low, high = _divide(x, y)
    largest = lax.sub(y.low, np.int32(1))
    whole = lax.select(x.low < 0, -largest, np.int32(0)), largest
    rises = lax.eq(low, high)
    ends = (lax.select(rises, lax.rem(a, y.low), b) for a, b in zip(x, whole, strict=True))
    return _unless(_is_no_divisor(y), Range(*ends))


def _magnitude(x: Range) -> Range:
    nearest = lax.clamp(x.low, np.int32(0), x.high)
    ends = Range(lax.abs(nearest), lax.max(lax.abs(x.low), lax.abs(x.high)))
    return _unless(x.low == np.iinfo(np.int32).min, ends)


def _shift_right(x: Range, y: Range) -> Range:
    ends = Range(*(lax.shift_right_arithmetic(end, y.low) for end in x))
    return _unless(lax.ne(y.low, y.high), ends)


# These never fall when an argument rises.
_RISING = ("clamp", "copy", "max", "min", "sign", "stop_gradient")
_Rules = dict[str, Callable[..., Range]]
# By the type of the result.
_ON_BOOLS: _Rules = {
    "eq": _equal,
    "ge": lambda x, y: _at_most(y, x),
    "gt": lambda x, y: _less(y, x),
    "le": _at_most,
    "lt": _less,
    "ne": lambda x, y: _negate(_equal(x, y)),
    "not": _negate,
    "xor": lambda x, y: _negate(_equal(x, y)),
}
_ON_INT32: _Rules = {
    "abs": _magnitude,
    "add": _add,
    "div": _divide,
    "mul": _multiply_integers,
    "neg": lambda x: _subtract(Range(np.int32(0), np.int32(0)), x),
    "rem": _remainder,
    "shift_right_arithmetic": _shift_right,
    "sub": _subtract,
}
# A sum is missing, since the kernel may fuse it with a product and so round it differently.
_ON_FLOATS: _Rules = {"mul": _multiply_floats}
