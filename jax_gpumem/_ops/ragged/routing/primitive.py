"""Moves rows from their tokens, or adds them up by token. Only `accelerate` binds it.

Each is the transpose of the other, and both are gathers. JAX would scatter, since it cannot know
that every token has the same number of rows, nor where they are.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_gpumem._core.shardings import varying_alike

# Operands: an array, each row's token, and each token's rows as [tokens, visits].
# Parameters: `adds`, which says that the array has the rows; JAX's op's `mode`; and `request`.
route_p = Primitive("gpumem_route")


def route(*operands: jax.Array, **params: Any) -> jax.Array:
    return route_p.bind(*varying_alike(*operands), **params)


def in_xla(
    array: jax.Array, token: jax.Array, rows: jax.Array, *, adds: bool, mode: Any, **_: Any
) -> Any:
    if not adds:
        # The indices are in range, but the mode decides how XLA fuses. In a cheaper one it would
        # add up a share's gradient within a scatter, with one thread for each row.
        return array.at[token].get(mode=mode, fill_value=0, wrap_negative_indices=False)
    visits = array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
    sums = visits.sum(1, jnp.float32 if array.dtype.itemsize < 4 else array.dtype)
    # A scatter's result is stored. XLA might otherwise add it up again for each of its users.
    return lax.optimization_barrier(sums.astype(array.dtype))


def _transpose(cotangent: Any, _: Any, *indices: Any, adds: bool, **params: Any) -> list[Any]:
    return [route(ad.instantiate_zeros(cotangent), *indices, adds=not adds, **params), None, None]


def _mapped(operands: Sequence[jax.Array], axes: Sequence[Any], **params: Any) -> Any:
    return jax.vmap(functools.partial(in_xla, **params), tuple(axes))(*operands), 0


ad.defjvp(route_p, lambda dot, _, *indices, **params: route(dot, *indices, **params), None, None)
ad.primitive_transposes[route_p] = _transpose
batching.primitive_batchers[route_p] = _mapped
