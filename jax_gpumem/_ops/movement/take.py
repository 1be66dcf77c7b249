import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_gpumem._core.auto_axes import can_use_auto_axes, in_auto_axes
from jax_gpumem._core.request import Request
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.movement import indexed
from jax_gpumem._ops.movement.indexing import Indexing, clipped
from jax_gpumem._ops.movement.indices import at_least_32_bits, integers, wrapped
from jax_gpumem._options import Implementation


def take(
    a: ArrayLike,
    indices: ArrayLike,
    axis: int | None = None,
    out: None = None,
    mode: str | None = None,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    fill_value: Any = None,
    *,
    out_sharding: Any = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`jax.numpy.take`, with its arguments and errors. For `implementation`, see `matmul`.

    Its gradient is `segment_sum`, so it accumulates 16-bit floats in float32.
    """
    request = Request.of("take", implementation)
    axis = None if axis is None else operator.index(axis)
    options = (axis, out, mode, unique_indices, indices_are_sorted, fill_value)
    # By repr too, because jit would take a fill of -0.0 for one of 0.0.
    ours = functools.partial(_take, request, options, repr(fill_value))
    if can_use_auto_axes(request, out_sharding):
        return in_auto_axes(ours, out_sharding, a, indices)
    if out_sharding is not None:
        request.allow_fallback(Obstacle("only XLA implements this out_sharding"))
        return jnp.take(a, indices, *options, **{"out_sharding": out_sharding})
    return ours(a, indices)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=jax.Inline.JAX_EARLY)
def _take(
    request: Request, options: tuple[Any, ...], _: str, a: jax.Array, indices: jax.Array
) -> jax.Array:
    indices = at_least_32_bits(indices)
    jax.eval_shape(lambda a, indices: jnp.take(a, indices, *options), a, indices)
    a = jnp.asarray(a)
    if jax.dtypes.issubdtype(a.dtype, jax.dtypes.extended):
        request.allow_fallback(Obstacle(f"the elements of {a.dtype} are not plain whole bytes"))
        return jnp.take(a, indices, *options)

    axis, _out, mode, unique_indices, indices_are_sorted, fill_value = options
    a, axis = (a.ravel(), 0) if axis is None else (a, axis % a.ndim)
    indices = integers("take", "indices", indices)
    if mode == "clip":  # For checkify to see the indices as they are. jit drops it.
        jnp.take(jax.lax.stop_gradient(a), indices, axis, mode=mode)
    if mode in ("clip", "wrap"):
        indices = (clipped if mode == "clip" else wrapped)(indices, a.shape[axis])
    indexing = Indexing(
        axis, from_end=True, indices_are_sorted=indices_are_sorted, unique_indices=unique_indices
    )
    fill = np.array(_default_fill(a.dtype) if fill_value is None else fill_value).astype(a.dtype)
    return indexed.take(a, indices, indexing=indexing, fill=fill.tobytes(), request=request)


def _default_fill(dtype: np.dtype) -> Any:
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.nan
    if jnp.issubdtype(dtype, jnp.signedinteger):
        return jnp.iinfo(dtype).min
    return True if dtype == np.bool_ else jnp.iinfo(dtype).max
