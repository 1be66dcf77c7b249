import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import concrete_or_error
from jax.typing import ArrayLike

from jax_gpumem._core.arguments import check_static, static_integer
from jax_gpumem._core.auto_axes import can_use_auto_axes, in_auto_axes
from jax_gpumem._core.request import Request
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.movement import indexed
from jax_gpumem._ops.movement.indexed.reference import is_narrow_float
from jax_gpumem._ops.movement.indexing import Indexing, clipped
from jax_gpumem._ops.movement.indices import integers
from jax_gpumem._options import Implementation


def segment_sum(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: str | lax.GatherScatterMode | None = None,
    out_sharding: Any = None,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`jax.ops.segment_sum`, with its arguments and errors. For `implementation`, see `matmul`.

    16-bit floats accumulate in float32. The kernel gives the same bits on every run.
    """
    size: Any = np.max(segment_ids) + 1 if num_segments is None else num_segments
    size = concrete_or_error(None, size, "segment_sum() `num_segments` argument.")
    if not jax.export.is_symbolic_dim(size):
        size = static_integer("segment_sum", "num_segments", size)
    check_static(
        "segment_sum",
        indices_are_sorted=indices_are_sorted,
        unique_indices=unique_indices,
        bucket_size=bucket_size,
        mode=mode,
        out_sharding=out_sharding,
    )
    options = (size, indices_are_sorted, unique_indices, bucket_size, mode, out_sharding)
    return _segment_sum(Request.of("segment_sum", implementation), options, data, segment_ids)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=jax.Inline.JAX_EARLY)
def _segment_sum(
    request: Request, options: tuple[Any, ...], data: jax.Array, ids: jax.Array
) -> jax.Array:
    size, indices_are_sorted, unique_indices, bucket_size, mode, out_sharding = options
    ids = integers("segment_sum", "segment_ids", ids)
    jax.eval_shape(lambda data, ids: jax.ops.segment_sum(data, ids, *options), data, ids)
    data = jnp.asarray(data)
    if can_use_auto_axes(request, out_sharding):
        ours = functools.partial(_segment_sum, request, (*options[:-1], None))
        return in_auto_axes(ours, out_sharding, data, ids)
    if out_sharding is not None:
        request.allow_fallback(Obstacle("only XLA implements this out_sharding"))
        return jax.ops.segment_sum(_in_float32(data), ids, *options).astype(data.dtype)

    if mode is not None and lax.GatherScatterMode.from_any(mode) == lax.GatherScatterMode.CLIP:
        # For checkify to see the indices as they are. jit drops it.
        jax.ops.segment_sum(lax.stop_gradient(data), ids, size, mode=mode)
        ids = clipped(ids, size)
    rows = jnp.broadcast_to(data, ids.shape + data.shape[1:])
    indexing = Indexing(
        0, from_end=False, indices_are_sorted=indices_are_sorted, unique_indices=unique_indices
    )
    if bucket_size is None:
        return indexed.segment_sum(rows, ids, indexing=indexing, size=size, request=request)

    # Each bucket is a batch. The rows that fill the last one are zeros.
    def in_buckets(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, -x.shape[0] % bucket_size)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(padded.shape[0] // bucket_size, bucket_size, *x.shape[1:])

    indexing = Indexing(1, from_end=False, batch_rank=1)
    rows, ids = in_buckets(_in_float32(rows)), in_buckets(ids)
    sums = indexed.segment_sum(rows, ids, indexing=indexing, size=size, request=request)
    return sums.sum(0).astype(data.dtype)


def _in_float32(x: jax.Array) -> jax.Array:
    return x.astype(np.float32) if is_narrow_float(x.dtype) else x
