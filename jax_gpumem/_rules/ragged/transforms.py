"""Derivatives and vmap for the ragged primitive."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jax_gpumem._ragged import Form
from jax_gpumem._rules.ragged.primitive import ragged_dot, ragged_p

# By form: how the cotangent of the left operand, and of the right, is made. The flag says whether
# the result's cotangent is the new left operand.
_TRANSPOSES = {
    Form.ROWS: ((Form.ROWS_BY_TRANSPOSE, True), (Form.DEPTH, False)),
    Form.ROWS_BY_TRANSPOSE: ((Form.ROWS, True), (Form.DEPTH, True)),
    Form.DEPTH: ((Form.ROWS_BY_TRANSPOSE, False), (Form.ROWS, False)),
}


def _transpose(
    g: Any, lhs: Any, rhs: Any, sizes: jax.Array, *, form: Form, **params: Any
) -> list[Any]:
    side = int(ad.is_undefined_primal(rhs))
    wanted, known = ((lhs, rhs), (rhs, lhs))[side]
    cotangents: list[Any] = [None] * 3
    if isinstance(g, ad.Zero):
        cotangents[side] = ad.Zero(wanted.aval)
        return cotangents
    form, g_is_left = _TRANSPOSES[form][side]
    out = ragged_dot(*((g, known) if g_is_left else (known, g)), sizes, form=form, **params)
    if not jnp.issubdtype(wanted.aval.dtype, jnp.complexfloating):
        out = jnp.real(out)
    cotangents[side] = out.astype(wanted.aval.dtype)
    return cotangents


def _batch(
    axis_data: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
) -> tuple[jax.Array, int | None]:
    """One product for each slice, in a loop."""
    mapped = {i: jnp.moveaxis(operands[i], x, 0) for i, x in enumerate(axes) if x is not None}

    def product(slices: dict[int, jax.Array]) -> jax.Array:
        return ragged_dot(*(slices.get(i, x) for i, x in enumerate(operands)), **params)

    return (lax.map(product, mapped), 0) if mapped else (product({}), None)


ad.defjvp(
    ragged_p,
    lambda g, _, rhs, sizes, **params: ragged_dot(g, rhs, sizes, **params),
    lambda g, lhs, _, sizes, **params: ragged_dot(lhs, g, sizes, **params),
    None,
)
ad.primitive_transposes[ragged_p] = _transpose
batching.fancy_primitive_batchers[ragged_p] = _batch
