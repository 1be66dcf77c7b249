"""Derivatives and vmap for the ragged primitive."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from jax_gpumem._core.contraction import Side
from jax_gpumem._core.looped_vmap import batch_in_a_loop
from jax_gpumem._ops.ragged.forms import Form
from jax_gpumem._ops.ragged.primitive import ragged_dot, ragged_p, split_routing, terms_of

# By form: the form that makes the cotangent of the left operand, and of the right, each with the
# side on which it takes the result's cotangent.
_TRANSPOSES = {
    Form.ROWS: ((Form.ROWS_BY_TRANSPOSE, Side.LHS), (Form.DEPTH, Side.RHS)),
    Form.ROWS_BY_TRANSPOSE: ((Form.ROWS, Side.LHS), (Form.DEPTH, Side.LHS)),
    Form.DEPTH: ((Form.ROWS_BY_TRANSPOSE, Side.RHS), (Form.ROWS, Side.RHS)),
}


def jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    out, dots = ragged_dot(*primals, **params), []
    for (lhs, rhs, *routing), (lhs_dot, rhs_dot, *_) in zip(
        *(terms_of(x, params["indexed"]) for x in (primals, tangents)), strict=True
    ):
        pairs = (lhs_dot, rhs), (lhs, rhs_dot)
        dots += [ragged_dot(*x, *routing, **params) for x in pairs if ad.Zero not in map(type, x)]
    if not dots:
        return out, ad.Zero(jax.typeof(out).to_tangent_aval())
    return out, functools.reduce(jnp.add, dots)


def _transpose(g: Any, *operands: Any, **params: Any) -> list[Any]:
    matrices, routing = split_routing(operands, params["indexed"])
    cotangents: list[Any] = [None] * len(operands)
    for i, matrix in enumerate(matrices):
        if ad.is_undefined_primal(matrix):
            terms = [] if isinstance(g, ad.Zero) else [(g, matrices[i ^ 1])]
            cotangents[i] = transposed(terms, Side(i % 2), matrix.aval, routing, **params)
    return cotangents


def transposed(
    terms: Sequence[tuple[jax.Array, jax.Array]],
    side: Side,
    wanted: ShapedArray,
    routing: Sequence[jax.Array],
    *,
    form: Form,
    indexed: Side | None,
    **params: Any,
) -> Any:
    """The cotangent of one side. Each term has a result's cotangent, and the other operand."""
    if not terms:
        return ad.Zero(wanted)
    form, g_side = _TRANSPOSES[form][side]
    # The indices stay with their array, wherever that goes.
    moves = {side: Side.OUT, Side(1 - side): Side(1 - g_side), Side.OUT: g_side}
    params["indexed"] = None if indexed is None else moves[indexed]
    params["segments"] = wanted.shape[0] if indexed is side else None
    matrices = (x for term in terms for x in (term if g_side is Side.LHS else term[::-1]))
    out = ragged_dot(*matrices, *routing, form=form, **params)
    if not jnp.issubdtype(wanted.dtype, jnp.complexfloating):
        out = jnp.real(out)
    return out.astype(wanted.dtype)


ad.primitive_jvps[ragged_p] = jvp
ad.primitive_transposes[ragged_p] = _transpose
# Each slice may have other groups.
batching.fancy_primitive_batchers[ragged_p] = functools.partial(batch_in_a_loop, ragged_dot)
