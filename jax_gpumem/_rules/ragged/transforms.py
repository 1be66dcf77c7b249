"""Derivatives and vmap for the ragged primitive."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from jax_gpumem._ragged import Form, Side
from jax_gpumem._rules.ragged.primitive import ragged_dot, ragged_p, split_routing, terms_of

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


def in_a_loop[T](
    function: Callable[..., T], arguments: Sequence[jax.Array], axes: Sequence[int | None]
) -> T:
    """`vmap`, one slice after another. Each may have other groups, and so needs its own launch."""
    mapped = {i: jnp.moveaxis(arguments[i], x, 0) for i, x in enumerate(axes) if x is not None}
    return lax.map(lambda own: function(*(own.get(i, x) for i, x in enumerate(arguments))), mapped)


def _batch(
    axis_data: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
) -> tuple[jax.Array, int | None]:
    product = functools.partial(ragged_dot, **params)
    if all(axis is None for axis in axes):
        return product(*operands), None
    return in_a_loop(product, operands, axes), 0


ad.primitive_jvps[ragged_p] = jvp
ad.primitive_transposes[ragged_p] = _transpose
batching.fancy_primitive_batchers[ragged_p] = _batch
