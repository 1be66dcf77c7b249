"""Derivatives and vmap for the ragged primitive."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jax_gpumem._ragged import Form, Side
from jax_gpumem._rules.ragged.primitive import ragged_dot, ragged_p

# By form: the form that makes the cotangent of the left operand, and of the right, each with the
# side on which it takes the result's cotangent.
_TRANSPOSES = {
    Form.ROWS: ((Form.ROWS_BY_TRANSPOSE, Side.LHS), (Form.DEPTH, Side.RHS)),
    Form.ROWS_BY_TRANSPOSE: ((Form.ROWS, Side.LHS), (Form.DEPTH, Side.LHS)),
    Form.DEPTH: ((Form.ROWS_BY_TRANSPOSE, Side.RHS), (Form.ROWS, Side.RHS)),
}


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    lhs, rhs, *routing = primals
    out = ragged_dot(*primals, **params)
    pairs = (tangents[0], rhs), (lhs, tangents[1])
    terms = [ragged_dot(*x, *routing, **params) for x in pairs if ad.Zero not in map(type, x)]
    if not terms:
        return out, ad.Zero(jax.typeof(out).to_tangent_aval())
    return out, functools.reduce(jnp.add, terms)


def _transpose(
    g: Any, lhs: Any, rhs: Any, *routing: jax.Array, form: Form, indexed: Side | None, **params: Any
) -> list[Any]:
    side = Side(ad.is_undefined_primal(rhs))
    wanted, known = ((lhs, rhs), (rhs, lhs))[side]
    cotangents: list[Any] = [None] * (2 + len(routing))
    if isinstance(g, ad.Zero):
        cotangents[side] = ad.Zero(wanted.aval)
        return cotangents
    form, g_side = _TRANSPOSES[form][side]
    # The indices stay with their array, wherever that goes.
    moves = {side: Side.OUT, Side(1 - side): Side(1 - g_side), Side.OUT: g_side}
    params["indexed"] = None if indexed is None else moves[indexed]
    params["segments"] = wanted.aval.shape[0] if indexed is side else None
    matrices = (g, known) if g_side is Side.LHS else (known, g)
    out = ragged_dot(*matrices, *routing, form=form, **params)
    if not jnp.issubdtype(wanted.aval.dtype, jnp.complexfloating):
        out = jnp.real(out)
    cotangents[side] = out.astype(wanted.aval.dtype)
    return cotangents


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


ad.primitive_jvps[ragged_p] = _jvp
ad.primitive_transposes[ragged_p] = _transpose
batching.fancy_primitive_batchers[ragged_p] = _batch
