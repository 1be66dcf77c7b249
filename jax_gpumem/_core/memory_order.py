"""Sees through the transposition in `matmul(a, b.T)`, or a slice. XLA copies those for a kernel.

The answers are only hints. The kernel's operand is still derived from the operands as given, by a
transposition or a concatenation that XLA cancels against the caller's steps.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.mlir import ir

from jax_gpumem._core.contraction import Labels

# Neither moves an element relative to the others.
_KEEP_ORDER = ("stablehlo.convert", "sdy.sharding_constraint")


def memory_order(value: Any, labels: Labels) -> Labels:
    """`labels`, which name the MLIR `value`'s axes, in the order of the array that it views."""
    while not isinstance(value.owner, ir.Block):
        producer = value.owner.operation
        if producer.name == "stablehlo.transpose":
            axes = list(ir.DenseI64ArrayAttr(producer.attributes["permutation"]))
            labels = tuple(labels[axes.index(axis)] for axis in range(len(axes)))
        elif producer.name not in _KEEP_ORDER:
            break
        value = producer.operands[0]
    return labels


class Slice(NamedTuple):
    """A range along one axis of the MLIR value `source`."""

    source: Any
    axis: int
    start: int
    shape: tuple[int, ...]


def slice_behind(value: Any) -> Slice | None:
    """The slice that `value` is, once that has been reshaped and then transposed."""
    while _producer(value) == "stablehlo.transpose":
        value = value.owner.operands[0]
    while _is_reshaped(value):
        value = value.owner.operands[0]
    if _producer(value) != "stablehlo.slice":
        return None
    source, shape = value.owner.operands[0], tuple(value.type.shape)
    starts, strides = (
        list(ir.DenseI64ArrayAttr(value.owner.attributes[x])) for x in ("start_indices", "strides")
    )
    axes = [axis for axis, size in enumerate(source.type.shape) if size != shape[axis]]
    if len(axes) != 1 or strides[axes[0]] != 1:
        return None
    return Slice(source, axes[0], starts[axes[0]], shape)


def _producer(value: Any) -> str | None:
    return None if isinstance(value.owner, ir.Block) else value.owner.operation.name


def _is_reshaped(value: Any) -> bool:
    if _producer(value) == "stablehlo.broadcast_in_dim":
        axes = list(ir.DenseI64ArrayAttr(value.owner.attributes["broadcast_dimensions"]))
        is_same_size = math.prod(value.type.shape) == math.prod(value.owner.operands[0].type.shape)
        return is_same_size and axes == sorted(axes)
    return _producer(value) == "stablehlo.reshape"


def with_memory_order(array: jax.Array, order: Labels) -> jax.Array:
    """The same array, for which `memory_order` finds that order of axes. XLA cancels each step."""
    lying = lax.bitcast_convert_type(lax.transpose(array, order), array.dtype)
    return lax.transpose(lying, np.argsort(order).tolist())
