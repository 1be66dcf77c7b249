"""`vmap` makes the mapped axis a part of the batch."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching

from jax_gpumem._core.looped_vmap import batch_in_a_loop
from jax_gpumem._core.op import OPS
from jax_gpumem._core.shardings import (
    explicit_sharding,
    may_be_split_by_xla,
    partitions,
    with_partitions,
)
from jax_gpumem._ops.attention.primitive import (
    AttentionPrimitive,
    attention_p,
    backward_p,
    paged_p,
    tangent_p,
)
from jax_gpumem._ops.attention.scoring import is_dense


def _batch(
    primitive: AttentionPrimitive,
    axis_data: Any,
    arguments: Sequence[jax.Array],
    axes: Sequence[int | None],
    **params: Any,
) -> tuple[list[jax.Array], list[int | None]]:
    shapes = [
        [size for i, size in enumerate(x.shape) if i != axis]
        for x, axis in zip(arguments, axes, strict=True)
    ]
    count, batch = axis_data.size, shapes[0][0]
    moving = [primitive.arrays + i for i in params.get("moving", ())]
    end = len(arguments) - len(moving) * (primitive is tangent_p)
    operands = [at for at in range(primitive.arrays, end) if at not in moving]
    pages = [1, 2] if primitive is paged_p else []
    shared = [*pages, *(at for at in operands if axes[at] is None and shapes[at][0] == 1)]

    # To merge a sharded batch into the mapped axis XLA gathers it, which the plain program did not.
    request, is_mapped = params["request"], any(axis is not None for axis in axes)
    may_yield = request.is_from_accelerate and request.implementation is None
    may_be_sharded = any(may_be_split_by_xla(jax.typeof(x)) for x in arguments)
    if may_yield and may_be_sharded and is_mapped and 1 not in (count, batch):
        return _batch_in_xla(primitive, axis_data, arguments, axes, **params)

    def is_copied(at: int) -> bool:
        return shapes[at][0] != batch or (axes[at] is None and at not in moving)

    # A loop is better than copies that are as large as all the scores, or as the whole cache.
    needs_a_loop = any(axes[at] is not None for at in pages) or any(
        is_dense(shapes[at]) and is_copied(at) for at in (*operands, *moving) if at not in shared
    )
    is_split = axis_data.explicit_mesh_axis or axis_data.spmd_name
    if not is_mapped or (needs_a_loop and (pages or not is_split)):
        return batch_in_a_loop(primitive, axis_data, arguments, axes, **params)

    apart = {
        at: batching.bdim_at_front(x, axes[at], count, axis_data.explicit_mesh_axis)
        for at, x in enumerate(arguments)
        if at not in shared
    }
    merged = [_merged(apart[at], batch) if at in apart else x for at, x in enumerate(arguments)]
    # A gradient is like its input, and the other results are like the queries.
    models = [0, 1, 2, *moving] if primitive is backward_p else [0] * 4
    results = zip(primitive(*merged, **params), models, strict=False)
    split = [_split(x, apart[at], batch) for x, at in results]
    return split, [0] * len(split)


def _batch_in_xla(
    primitive: AttentionPrimitive,
    axis_data: Any,
    arguments: Sequence[jax.Array],
    axes: Sequence[int | None],
    **params: Any,
) -> tuple[list[jax.Array], list[int | None]]:
    op: Any = OPS[primitive]
    reference = functools.partial(op.reference, **params)
    results = jax.vmap(reference, tuple(axes), spmd_axis_name=axis_data.spmd_name)(*arguments)
    return results, [0] * len(results)


def _merged(array: jax.Array, batch: Any) -> jax.Array:
    count, _, *rest = array.shape
    if sharding := explicit_sharding(jax.typeof(array)):
        outer, inner, *others = partitions(sharding, array.ndim)
        both = tuple(jax.tree.leaves([outer, inner]))
        sharding = with_partitions(sharding, [both or None, *others])
    whole = jnp.broadcast_to(array, (count, batch, *rest))
    return lax.reshape(whole, (count * batch, *rest), out_sharding=sharding)


def _split(result: jax.Array, model: jax.Array, batch: Any) -> jax.Array:
    """Undoes `_merged` of `model`. The gradient of an operand that it broadcast is summed."""
    if sharding := explicit_sharding(jax.typeof(result)):
        leading = partitions(jax.typeof(model).sharding, model.ndim)[:2]
        sharding = with_partitions(sharding, [*leading, *partitions(sharding, result.ndim)[1:]])
    whole = lax.reshape(result, (model.shape[0], batch, *result.shape[1:]), out_sharding=sharding)
    return whole if model.shape[1] == batch else whole.sum(1, keepdims=True)


for _primitive in attention_p, paged_p, tangent_p, backward_p:
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
