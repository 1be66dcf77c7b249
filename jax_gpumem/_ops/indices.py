"""What the ops that take indices do to them first."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_gpumem._indexing import widened


def integers(op: str, name: str, indices: jax.Array) -> jax.Array:
    if indices.size == 0:  # An empty list comes as floats.
        return indices.astype(np.int32)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"{op} needs integers for {name}; got {indices.dtype}")
    return indices.astype(np.int32) if jax.dtypes.itemsize_bits(indices.dtype) < 8 else indices


def clipped(indices: jax.Array, size: int) -> jax.Array:
    return jnp.clip(widened(indices, size), 0, jax.core.max_dim(size - 1, 0))


def wrapped(indices: jax.Array, size: int) -> jax.Array:
    return widened(indices, size) % jax.core.max_dim(size, 1)
