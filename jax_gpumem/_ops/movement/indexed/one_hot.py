"""A scatter-add of one element into each row of zeros, which lowers to a select that XLA fuses.

It is a primitive so that on a mesh it can be the caller's scatter, where a select would send more.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_gpumem._ops.movement.indexing import clipped

# Operands: those of `lax.scatter_add`. Parameters: `request`, and that function's
# `dimension_numbers`, `mode`, `indices_are_sorted` and `unique_indices`.
one_hot_p = Primitive("gpumem_one_hot")


def within_mode(indices: jax.Array, size: int, mode: lax.GatherScatterMode) -> jax.Array:
    """Clips the indices if `mode` says so. Any that stays out of range is dropped later."""
    return clipped(indices, size) if mode == lax.GatherScatterMode.CLIP else indices


def as_select(
    zeros: jax.Array, indices: jax.Array, updates: jax.Array, *, mode: Any, **_: Any
) -> jax.Array:
    ids = within_mode(indices[..., 0], zeros.shape[-1], mode)
    is_hit = lax.broadcasted_iota(np.int32, zeros.shape, zeros.ndim - 1) == ids
    return jnp.where(is_hit, updates, zeros)


def _jvp(g: jax.Array, zeros: jax.Array, indices: jax.Array, _: Any, **params: Any) -> jax.Array:
    return as_select(zeros, indices, g, **params)


def _transpose(g: Any, zeros: jax.Array, indices: jax.Array, updates: Any, **params: Any) -> Any:
    select = functools.partial(as_select, zeros, indices, **params)
    return None, None, *jax.linear_transpose(select, updates.aval)(ad.instantiate_zeros(g))


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> Any:
    return jax.vmap(functools.partial(as_select, **params), tuple(axes))(*operands), 0


one_hot_p.def_abstract_eval(lambda zeros, *_, **__: zeros)
ad.defjvp(one_hot_p, None, None, _jvp)
ad.primitive_transposes[one_hot_p] = _transpose
batching.primitive_batchers[one_hot_p] = _batch
