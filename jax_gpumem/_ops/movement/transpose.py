import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_gpumem._core.request import Request
from jax_gpumem._ops.movement.permute import permute_p
from jax_gpumem._options import Implementation


def transpose(
    a: ArrayLike, axes: Sequence[int] | None = None, *, implementation: Implementation | None = None
) -> jax.Array:
    """`jax.numpy.transpose`, with its arguments and errors. For `implementation`, see `matmul`."""
    given = None if axes is None else tuple(map(operator.index, axes))
    return _transpose(Request.of("transpose", implementation), given, a)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=jax.Inline.JAX_EARLY)
def _transpose(request: Request, axes: tuple[int, ...] | None, a: jax.Array) -> jax.Array:
    rank = jax.eval_shape(lambda a: jnp.transpose(a, axes), a).ndim
    order = reversed(range(rank)) if axes is None else (axis % rank for axis in axes)
    return permute_p.bind(jnp.asarray(a), axes=tuple(order), request=request)
