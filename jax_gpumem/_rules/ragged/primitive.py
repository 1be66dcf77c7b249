"""What the primitive means, and how it is bound."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jax_gpumem._errors import Obstacle
from jax_gpumem._indexing import Indexing
from jax_gpumem._ragged import Form, Side, within_rows
from jax_gpumem._rules.indexed import reference
from jax_gpumem._rules.ragged.product import RaggedProduct
from jax_gpumem._rules.request import Request
from jax_gpumem._rules.varying import varying_alike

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
    is_a_rewrite: bool = False,
    **params: Any,
) -> jax.Array:
    """After `accelerate` it is the caller's own op, since cutting sharded sizes would move them."""
    lhs, rhs = with_rows_gathered((lhs, rhs), indexed, *indices)
    if not is_a_rewrite:
        sizes = within_rows(sizes, lhs.shape[0])
    out = lax.ragged_dot_general(lhs, rhs, sizes, form.dimension_numbers, **params)
    if indexed is Side.OUT:
        return reference.segment_sum(out, *indices, indexing=BY_ROWS, size=segments)
    return out


@ragged_p.def_abstract_eval
def _abstract_eval(*operands: ShapedArray, request: Request, **params: Any) -> Any:
    operands = terms_of(operands, params["indexed"])[0]
    (out,) = jax.make_jaxpr(functools.partial(xla_ragged_dot, **params))(*operands).out_avals
    # Refuses what no GPU could run, at the user's own line rather than at lowering.
    if request.implementation in ("cuda", "pallas"):
        product = RaggedProduct(
            operands, out, params["form"], params["indexed"], params["precision"]
        )
        try:
            product.arranged(request.implementation)
        except Obstacle as obstacle:
            request.allow_fallback(obstacle)
    return out
