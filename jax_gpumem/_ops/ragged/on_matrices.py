"""Reduces a ragged product with any axes to products of matrices."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gpumem._fusion.api import accumulator_dtype
from jax_gpumem._ops.ragged.forms import Form, within_rows

# Takes `lhs`, `rhs` and `sizes`, and the keywords `form` and `preferred_element_type`.
Multiply = Callable[..., jax.Array]


def on_matrices(
    multiply: Multiply,
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    numbers: lax.RaggedDotDimensionNumbers,
    result: jax.ShapeDtypeStruct,
) -> jax.Array:
    """Axes of one kind merge. Batch axes are mapped, and so are those outside the ragged axis."""
    (contracted, rhs_contracted), (batch, rhs_batch) = numbers.dot_dimension_numbers
    (ragged,), groups = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    free = [i for i in range(lhs.ndim) if i not in (*contracted, *batch)]
    rhs_free = [i for i in range(rhs.ndim) if i not in (*rhs_contracted, *rhs_batch, *groups)]
    like_ragged = list(free if groups else contracted)
    place = like_ragged.index(ragged)
    outer, rows = like_ragged[:place], like_ragged[place:]

    # Each row of the ragged axis becomes `inner` rows of the matrix.
    if (inner := math.prod(lhs.shape[i] for i in rows[1:])) != 1:
        cut = functools.partial(within_rows, rows=lhs.shape[ragged])
        sizes = jnp.vectorize(cut, signature="(g)->(g)")(sizes) * inner
    mapped = [list(x) for x in (batch, outer) if x]
    sizes = jnp.broadcast_to(sizes, (*(lhs.shape[i] for i in (*batch, *outer)), sizes.shape[-1]))
    sizes = sizes.reshape(*_extents(lhs, mapped), sizes.shape[-1])
    lhs = _merged(lhs, [*mapped, rows, contracted if groups else free])

    if not groups:
        form, rhs_mapped = Form.DEPTH, [rhs_batch, rhs_contracted[:place]]
        matrix = [rhs_contracted[place:], rhs_free]
    elif max(rhs_contracted, default=-1) > max(rhs_free, default=-1):
        form, rhs_mapped = Form.ROWS_BY_TRANSPOSE, [rhs_batch]
        matrix = [groups, rhs_free, rhs_contracted]
    else:
        form, rhs_mapped, matrix = Form.ROWS, [rhs_batch], [groups, rhs_contracted, rhs_free]
    rhs = _merged(rhs, [*filter(None, rhs_mapped), *matrix])

    product: Multiply = functools.partial(multiply, form=form)
    if outer and groups:
        product = jax.vmap(product, (0, None, 0))
    elif outer:
        product = functools.partial(_summed, product, result.dtype)
    if batch:
        product = jax.vmap(product, out_axes=0 if groups else 1)
    return product(lhs, rhs, sizes).reshape(result.shape)


def _extents(array: jax.Array, runs: Sequence[Sequence[int]]) -> list[int]:
    return [math.prod(array.shape[i] for i in run) for run in runs]


def _merged(array: jax.Array, runs: Sequence[Sequence[int]]) -> jax.Array:
    """Transposes and reshapes the array, so that it has one axis for each of `runs`."""
    return lax.transpose(array, [i for run in runs for i in run]).reshape(_extents(array, runs))


def _summed(product: Multiply, dtype: np.dtype, *operands: jax.Array) -> jax.Array:
    """Sums the products over an outer contracted axis, and rounds once."""
    wide = accumulator_dtype(dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype
    parts = jax.vmap(functools.partial(product, preferred_element_type=wide))(*operands)
    return parts.sum(0, wide).astype(dtype)
