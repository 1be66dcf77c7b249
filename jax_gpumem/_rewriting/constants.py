"""Finds a formula in positions for a constant array, such as `np.tril` makes."""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gpumem._core.graph import Program, Value

Formula = Callable[[], Any]
_found: weakref.WeakKeyDictionary[Value, Value | None] = weakref.WeakKeyDictionary()


def contents(value: Value) -> np.ndarray | None:
    """None unless it is known while tracing. An outer trace's values are constants too."""
    array = value.constant
    if isinstance(array, jax.core.Tracer) or not isinstance(value.aval, jax.core.ShapedArray):
        return None
    if array is None or (isinstance(array, jax.Array) and not array.is_fully_addressable):
        return None
    with jax.transfer_guard_device_to_host("allow"):
        return np.asarray(array, dtype) if isinstance(dtype := value.aval.dtype, np.dtype) else None


def as_computed(value: Value) -> Value | None:
    """An equal value that steps compute from positions, and from at most two numbers a row."""
    if value not in _found:
        array = contents(value)
        formula = None if array is None or array.size < 2 else _formula(array)
        _found[value] = formula and Program(jax.make_jaxpr(formula)()).outputs[0]
    return _found[value]


def _formula(array: np.ndarray) -> Formula | None:
    axes = [axis for axis, size in enumerate(array.shape) if size != 1]
    first = array.flat[0]
    is_first = array == first
    if is_first.all():
        return lambda: lax.full(array.shape, first, array.dtype)
    if len(axes) == 1:
        return _counting(array, *axes)
    second = array.flat[is_first.argmin()]
    if not (is_first | (array == second)).all():
        return None
    low, high = sorted([first, second])
    return _runs(array, high, low, *axes[-2:]) or _runs(array, low, high, *axes[-2:])


def _counting(array: np.ndarray, axis: int) -> Formula | None:
    first = array.flat[0]
    if array.dtype.kind != "i" or (np.diff(array.ravel()) != 1).any():
        return None
    return lambda: lax.broadcasted_iota(array.dtype, array.shape, axis) + first


def _runs(array: np.ndarray, inside: Any, outside: Any, rows: int, columns: int) -> Formula | None:
    """For an array that has one run of `inside` in each row. A band needs no list of them."""
    is_inside, width = array == inside, array.shape[columns]
    starts = is_inside.argmax(columns, keepdims=True).astype(np.int32)
    counts = is_inside.sum(columns, np.int32, keepdims=True)
    ends = width - np.flip(is_inside, columns).argmax(columns, keepdims=True)
    if ((counts != 0) & (starts + counts != ends)).any():
        return None
    row = np.indices(starts.shape, np.int32)[rows]
    left, right = (starts - row)[counts != 0].min(), (starts + counts - row)[counts != 0].max()
    band = np.clip(row + right, 0, width) - np.clip(row + left, 0, width)

    def formula() -> jax.Array:
        i, j = (lax.broadcasted_iota(np.int32, array.shape, axis) for axis in (rows, columns))
        if (band != counts).any():
            bounds = [j >= starts, j < starts + counts]
        else:
            bounds = [j >= i + left] if (row + left > 0).any() else []
            bounds += [j <= i + (right - 1)] if (row + right < width).any() else []
        return jnp.where(bounds[0] & bounds[-1], inside, outside)

    return formula
