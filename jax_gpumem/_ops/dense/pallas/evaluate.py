"""Evaluates an `Expression` on arrays in registers.

Mosaic GPU has few operations on narrow types. So every value is held in 32 bits, a boolean as 0 or
1, and is narrowed to its node's dtype after each operation.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gpumem._epilogue.expression import (
    CONSTANT,
    FLOATS,
    OPERAND,
    OPERATIONS,
    PRODUCT,
    REPRODUCIBLE,
    Expression,
    Node,
)
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.dense.pallas import functions
from jax_gpumem._ops.dense.pallas.functions import where

Array = jax.Array
Rules = dict[str, Callable[..., Array]]


def _as_in_lax(names: str) -> Rules:
    return {name: getattr(lax, name) for name in names.split()}


def _select_n(which: Array, *cases: Array) -> Array:
    chosen = cases[0]
    for i, case in enumerate(cases[1:], start=1):
        chosen = lax.select(which >= i, case, chosen)
    return chosen


# Each rule takes a node's arguments, and then its numbers.
_ON_NUMBERS: Rules = {
    **_as_in_lax("abs add clamp max min mul neg square sub eq ge gt le lt ne"),
    "integer_pow": functions.integer_pow,
    "select_n": _select_n,
    "sign": functions.sign,
}
_ON_FLOATS: Rules = {
    **_ON_NUMBERS,
    **_as_in_lax("cos div exp exp2 log rsqrt sin sqrt tanh"),
    "ceil": lambda x: -functions.floor(-x),
    "erf": functions.erf,
    "erfc": functions.erfc,
    "expm1": functions.expm1,
    "floor": functions.floor,
    "is_finite": lambda x: abs(x) < math.inf,
    "log1p": functions.log1p,
    "log2": lambda x: lax.log(x) / math.log(2),
    "logistic": functions.logistic,
    "reduce_precision": functions.reduce_precision,
    "round": lambda x, method: lax.round(x, lax.RoundingMethod(method)),
}
_ON_INTEGERS: Rules = {
    **_ON_NUMBERS,
    "and": lax.bitwise_and,
    "div": lambda x, y: functions.divide_integers(x, y)[0],
    "not": lambda x: x ^ np.array(-1).astype(x.dtype),
    "or": lax.bitwise_or,
    "rem": lambda x, y: functions.divide_integers(x, y)[1],
    "xor": lax.bitwise_xor,
}
_SHIFTS = ("shift_left", "shift_right_arithmetic", "shift_right_logical")


def check(expression: Expression) -> None:
    """Raises an `Obstacle` for an operation that has no lowering."""
    for node in expression.nodes:
        if node.op in OPERATIONS and _rule(node, expression) is None:
            raise Obstacle(f"Mosaic GPU has no {node.op} of {node.dtype}, which the epilogue uses")


def evaluate(expression: Expression, product: Array, operands: Sequence[Array]) -> list[Array]:
    """The operands are `widened`, and of the product's shape. The results are float32."""
    values: list[Array] = []
    uses = expression.uses()
    for i, node in enumerate(expression.nodes):
        if node.op == PRODUCT:
            value = product
        elif node.op == OPERAND:
            value = operands[node.numbers[0]]
        elif node.op == CONSTANT:
            value = lax.full(product.shape, node.value.astype(_held(node.dtype)))
        else:
            rule = _rule(node, expression)
            assert rule is not None
            value = _narrowed(rule(*(values[x] for x in node.arguments), *node.numbers), node.dtype)
            if uses[i] > 1 and node.dtype in FLOATS and node.op not in REPRODUCIBLE:
                value = _with_rounding_kept(value)
        values.append(value)
    return [values[x] for x in expression.results]


def widened(x: Array) -> Array:
    return lax.convert_element_type(x, _held(x.dtype))


def _with_rounding_kept(x: Array) -> Array:
    """An identity that compilers keep, so that no use merges with `x` and skips its rounding."""
    return where(lax.ne(x, x), math.nan, x, x)


def _held(dtype: np.dtype) -> np.dtype:
    return np.dtype("float32" if dtype in FLOATS else "uint32" if dtype == np.uint32 else "int32")


def _rule(node: Node, expression: Expression) -> Callable[..., Array] | None:
    source = expression.nodes[node.arguments[-1]].dtype
    if node.op == "convert_element_type":
        return functools.partial(_convert, node.dtype)
    if node.op == "bitcast_convert_type":
        return functools.partial(_bitcast, source, node.dtype)
    if node.op in _SHIFTS:
        return functools.partial(_shift, node.op, 8 * source.itemsize)
    if node.op == "reduce_precision" and source == jnp.float16 and node.numbers[0] >= 5:
        # Its subnormals stay, and are normal in float32, where they would round differently.
        return (lambda x, *_: x) if node.numbers[1] >= 10 else None
    return (_ON_FLOATS if source in FLOATS else _ON_INTEGERS).get(node.op)


def _narrowed(x: Array, dtype: np.dtype) -> Array:
    """Rounds or wraps to `dtype`, but leaves the value in 32 bits."""
    if x.dtype == jnp.bool_:
        return lax.select(x, *(lax.full(x.shape, np.int32(bit)) for bit in (1, 0)))
    if dtype in FLOATS:
        return widened(lax.convert_element_type(x, dtype))
    if dtype.itemsize == 4:
        return lax.convert_element_type(x, dtype)
    x = lax.convert_element_type(x, jnp.int32)
    if dtype.kind == "i":
        return _sign_extended(x, 8 * dtype.itemsize)
    return x & (1 if dtype == jnp.bool_ else np.iinfo(dtype).max)


def _sign_extended(x: Array, bits: int) -> Array:
    return (x << 32 - bits) >> 32 - bits


def _convert(dtype: np.dtype, x: Array) -> Array:
    if dtype == jnp.bool_:
        return x != 0
    if x.dtype == jnp.float32 and dtype not in FLOATS:
        return functions.to_integer(x, dtype, _held(dtype))
    return lax.convert_element_type(x, _held(dtype))


def _bitcast(source: np.dtype, dtype: np.dtype, x: Array) -> Array:
    if source not in FLOATS and dtype not in FLOATS:
        return x
    return widened(lax.bitcast_convert_type(lax.convert_element_type(x, source), dtype))


def _shift(op: str, bits: int, x: Array, count: Array) -> Array:
    """XLA shifts every bit out where the count is too large, which Mosaic leaves undefined."""
    x, count = (lax.convert_element_type(value, jnp.int32) for value in (x, count))
    valid = (count >= 0) & (count < bits)
    count = where(valid, count, bits - 1, count)
    if op == "shift_right_arithmetic":
        return _sign_extended(x, bits) >> count
    if op == "shift_left":
        return where(valid, x << count, 0, x)
    return where(valid, lax.shift_right_logical(x & 2**bits - 1 if bits < 32 else x, count), 0, x)
