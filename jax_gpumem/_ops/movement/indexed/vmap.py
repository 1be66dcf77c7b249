"""A mapped axis joins `batch` if the indices have it too, and otherwise `outer` or `picks`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jax_gpumem._ops.movement.indexed.primitives import Indexed, scatter, segment_sum, take
from jax_gpumem._ops.movement.indexing import Indexing

_INDICES = 1  # Their place among every primitive's operands.


def _batch(
    call: Indexed,
    axis_data: Any,
    operands: Sequence[jax.Array],
    mapped_axes: Sequence[int | None],
    *,
    indexing: Indexing,
    **params: Any,
) -> tuple[jax.Array, int | None]:
    if all(axis is None for axis in mapped_axes):
        return call(*operands, indexing=indexing, **params), None

    def at(position: int, i: int) -> jax.Array:
        array, axis = operands[i], mapped_axes[i]
        if axis is None:
            array, axis = (
                batching.broadcast(array, axis_data.size, 0, axis_data.explicit_mesh_axis),
                0,
            )
        return jnp.moveaxis(array, axis, position)

    axis, rank = indexing.axis, indexing.batch_rank
    if call is take and mapped_axes[0] is None:
        # The table is not copied for each slice, whose indices may repeat another's.
        indexing = dataclasses.replace(indexing, indices_are_sorted=False, unique_indices=False)
        return call(operands[0], at(rank, _INDICES), indexing=indexing, **params), axis
    if mapped_axes[_INDICES] is None:
        moved = [x if i == _INDICES else at(rank, i) for i, x in enumerate(operands)]
        return call(*moved, indexing=dataclasses.replace(indexing, axis=axis + 1), **params), rank
    indexing = dataclasses.replace(indexing, axis=axis + 1, batch_rank=rank + 1)
    return call(*(at(0, i) for i in range(len(operands))), indexing=indexing, **params), 0


for _call in (take, segment_sum, scatter):
    batching.fancy_primitive_batchers[_call.primitive] = functools.partial(_batch, _call)
