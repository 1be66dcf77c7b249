"""What the ops that take indices do to their arguments first."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gpumem._core.arguments import check_array
from jax_gpumem._ops.movement.indexing import widened


def at_least_32_bits(indices: jax.Array) -> jax.Array:
    """JAX 0.11 cannot index a long axis with narrower integers. Anything else passes unchanged."""
    is_integer = hasattr(indices, "dtype") and jnp.issubdtype(indices.dtype, jnp.integer)
    return indices.astype(np.int32) if is_integer and indices.dtype.itemsize < 4 else indices


def integers(op: str, name: str, indices: Any) -> jax.Array:
    check_array(op, name, indices)
    indices = jnp.asarray(indices)
    if indices.size == 0:  # An empty list comes as floats.
        return indices.astype(np.int32)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"{op} needs integers for {name}; got {indices.dtype}")
    return at_least_32_bits(indices)


def wrapped(indices: jax.Array, size: int) -> jax.Array:
    return widened(indices, size) % jax.core.max_dim(size, 1)
