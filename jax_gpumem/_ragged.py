"""The three forms of a ragged product, which are one another's derivatives."""

import enum

import jax
import jax.numpy as jnp
from jax import lax

from jax_gpumem._contraction import Size


class Form(enum.Enum):
    """`r` is the ragged axis, and `g` counts the groups."""

    ROWS = "rk,gkn->rn"
    ROWS_BY_TRANSPOSE = "rk,gnk->rn"
    DEPTH = "rm,rn->gmn"

    @property
    def dimension_numbers(self) -> lax.RaggedDotDimensionNumbers:
        if self is Form.DEPTH:
            return lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())
        contracted = 1 if self is Form.ROWS else 2
        return lax.RaggedDotDimensionNumbers((((1,), (contracted,)), ((), ())), (0,), (0,))


def as_int32(sizes: jax.Array) -> jax.Array:
    """Sizes that do not fit are clipped, and so stay too large or too small."""
    if sizes.dtype != jnp.int32 and sizes.dtype.itemsize >= 4:
        sizes = jnp.clip(sizes, 0, 2**31 - 1)
    return sizes.astype(jnp.int32)


def within_rows(sizes: jax.Array, rows: Size) -> jax.Array:
    """As the kernel reads them: negative sizes count as 0, and groups are cut at the last row."""
    limit = jnp.asarray(rows).astype(jnp.uint32)
    each = jnp.minimum(jnp.maximum(sizes, 0).astype(jnp.uint32), limit)
    ends = lax.associative_scan(lambda a, b: jnp.minimum(a + b, limit), each)
    return jnp.diff(ends, prepend=jnp.zeros(1, jnp.uint32)).astype(jnp.int32)
