import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_gpumem._core.request import Request
from jax_gpumem._ops.movement.permute import permute_p
from jax_gpumem._options import Implementation


def copy(
    a: ArrayLike, order: str | None = None, *, implementation: Implementation | None = None
) -> jax.Array:
    """`jax.numpy.copy`, with its arguments and errors. For `implementation`, see `matmul`."""
    return _copy(Request.of("copy", implementation), order, a)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=jax.Inline.JAX_EARLY)
def _copy(request: Request, order: str | None, a: jax.Array) -> jax.Array:
    rank = jax.eval_shape(lambda a: jnp.copy(a, order), a).ndim
    return permute_p.bind(jnp.asarray(a), axes=tuple(range(rank)), request=request)
