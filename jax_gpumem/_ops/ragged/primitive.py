"""What the primitive means, and how it is bound."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jax_gpumem._core.contraction import Side
from jax_gpumem._core.request import Request
from jax_gpumem._core.varying import varying_alike
from jax_gpumem._gemm.op import as_dot_general, numerics_for_policy
from jax_gpumem._ops.movement.indexed import reference
from jax_gpumem._ops.movement.indexing import Indexing
from jax_gpumem._ops.ragged.forms import Form, within_rows

# Operands: `lhs` and `rhs` for each term of a sum, all of the same types; then the routing, which
# is int32 `sizes`, and int32 `indices` if a side is indexed. Parameters: `form`, `indexed`,
# `segments` (the rows of an indexed result), `request`, and `lax.ragged_dot_general`'s `precision`
# (never None) and `preferred_element_type`.
ragged_p = Primitive("gpumem_ragged_dot")

BY_ROWS = Indexing(axis=0, from_end=False)


def ragged_dot(*operands: jax.Array, **params: Any) -> jax.Array:
    return ragged_p.bind(*varying_alike(*operands), **params)


def split_routing[T](operands: Sequence[T], indexed: Side | None) -> tuple[list[T], list[T]]:
    count = 1 if indexed is None else 2
    return list(operands[:-count]), list(operands[-count:])


def terms_of[T](operands: Sequence[T], indexed: Side | None) -> list[tuple[T, ...]]:
    """The operands of each term, as a product of its own."""
    matrices, routing = split_routing(operands, indexed)
    return [(*pair, *routing) for pair in itertools.batched(matrices, 2)]


def with_rows_gathered(
    matrices: Sequence[jax.Array], indexed: Side | None, *indices: jax.Array
) -> list[jax.Array]:
    """The operands, as a product with no indices would take them."""
    return [
        reference.take(x, *indices, indexing=BY_ROWS, fill=bytes(x.dtype.itemsize))
        if i == indexed
        else x
        for i, x in enumerate(matrices)
    ]


def xla_ragged_dot(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    *indices: jax.Array,
    form: Form,
    indexed: Side | None,
    segments: Any,
    is_from_accelerate: bool = False,
    **params: Any,
) -> jax.Array:
    """After `accelerate` it is the caller's own op, since cutting sharded sizes would move them."""
    lhs, rhs = with_rows_gathered((lhs, rhs), indexed, *indices)
    if not is_from_accelerate:
        sizes = within_rows(sizes, lhs.shape[0])
    out = lax.ragged_dot_general(lhs, rhs, sizes, form.dimension_numbers, **params)
    if indexed is Side.OUT:
        return reference.segment_sum(out, *indices, indexing=BY_ROWS, size=segments)
    return out


def indexing_steps(
    *operands: Any, form: Form, indexed: Side | None, segments: Any, **_: Any
) -> Any:
    """JAX has no check for a ragged product itself, only for the gather or the sum beside it."""
    if indexed is None:
        return []
    indices = operands[-1]
    if indexed is not Side.OUT:
        return with_rows_gathered(operands[:2], indexed, indices)
    shape = len(indices), operands[1].shape[1 if form is Form.ROWS_BY_TRANSPOSE else 2]
    rows = lax.full_like(operands[0], 0, shape=shape)
    return reference.segment_sum(rows, indices, indexing=BY_ROWS, size=segments)


def as_jax_product(*types: Any, form: Form, request: Request, **params: Any) -> Any:
    """For checkpoint policies. `accelerate` is not to save more than the plain program would."""
    if not request.is_from_accelerate:
        return as_dot_general(*types, **params)
    numbers = {"ragged_dot_dimension_numbers": form.dimension_numbers}
    return _ragged_dot_general(), types[:3], numerics_for_policy(params) | numbers


@functools.cache
def _ragged_dot_general() -> Any:
    """JAX has no public name for the primitive."""
    rows, weights = (ShapedArray((1,) * rank, jnp.float32) for rank in (2, 3))
    traced = jax.make_jaxpr(lax.ragged_dot)(rows, weights, ShapedArray((1,), jnp.int32))
    return traced.eqns[-1].primitive
