"""Fills the results of users' kernels before a launch, so that an unwritten element shows.

Otherwise it could hold the right value, left in that memory by another kernel.
"""

import contextlib

import jax
import jax.numpy as jnp

_poisoning = jax.make_user_context(default_value=False)


def poisoned_results() -> contextlib.AbstractContextManager[object]:
    """Applies to the kernels that are traced within it."""
    return _poisoning(True)


def is_poisoning() -> bool:
    return _poisoning.value


def poison(like: jax.ShapeDtypeStruct) -> jax.Array:
    is_integer = jnp.issubdtype(like.dtype, jnp.integer)
    return jnp.full(like.shape, jnp.iinfo(like.dtype).max if is_integer else jnp.nan, like.dtype)
