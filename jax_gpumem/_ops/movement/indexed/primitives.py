"""The three indexed primitives, and their transformation rules.

take and segment_sum are each other's transposes, and scatter's derivatives are made of them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_gpumem._core.request import Request
from jax_gpumem._core.shardings import can_use_auto_axes, in_auto_axes, varying_alike
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.movement.indexed import reference
from jax_gpumem._ops.movement.indexing import Indexing, ReduceOp

_INDICES = 1  # The place of the indices among each primitive's operands.


class Indexed:
    """Calling it binds `primitive`, whose parameters are `request` and those of `xla`."""

    def __init__(self, xla: Callable[..., jax.Array]) -> None:
        self.xla, self.primitive = xla, Primitive(f"gpumem_{xla.__name__}")

    def __call__(self, *operands: jax.Array, request: Request, **params: Any) -> jax.Array:
        types = list(map(jax.typeof, operands))
        if any(x.sharding.spec.unreduced for x in types):
            request.allow_fallback(Obstacle("an operand is unreduced"))
            return self.xla(*operands, **params)
        if any(any(x.sharding.spec.partitions) for x in types):
            (out,) = jax.make_jaxpr(functools.partial(self.xla, **params))(*operands).out_avals
            if not can_use_auto_axes(request, out.sharding):
                return self.xla(*operands, **params)
            # JAX could not infer the shardings of the gradients.
            again = functools.partial(self, request=request, **params)
            return in_auto_axes(again, out.sharding, *operands)
        return self.primitive.bind(*varying_alike(*operands), request=request, **params)


take = Indexed(reference.take)
segment_sum = Indexed(reference.segment_sum)
scatter = Indexed(reference.scatter)


def _take_or_zero(table: jax.Array, indices: jax.Array, **params: Any) -> jax.Array:
    return take(table, indices, fill=bytes(table.dtype.itemsize), **params)


def _take_jvp(g: jax.Array, _: Any, indices: jax.Array, *, fill: bytes, **params: Any) -> jax.Array:
    return _take_or_zero(g, indices, **params)


def _take_transpose(g: Any, table: Any, indices: jax.Array, *, fill: bytes, **params: Any) -> Any:
    size = table.aval.shape[params["indexing"].axis]
    return None if isinstance(g, ad.Zero) else segment_sum(g, indices, size=size, **params), None


def _segment_sum_transpose(g: Any, _: Any, indices: jax.Array, *, size: int, **params: Any) -> Any:
    return None if isinstance(g, ad.Zero) else _take_or_zero(g, indices, **params), None


def _scatter_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, op: ReduceOp, **params: Any
) -> tuple[jax.Array, Any]:
    table, indices, rows = primals
    out = scatter(table, indices, rows, op=op, **params)
    if not jnp.issubdtype(out.dtype, jnp.inexact):
        return out, ad.Zero(jax.typeof(out).to_tangent_aval())
    g_table, g_rows = (ad.instantiate_zeros(tangents[i]) for i in (0, 2))
    if op != "add":
        table_share, rows_share = _shares(out, table, indices, rows, **params)
        g_table, g_rows = g_table * table_share, g_rows * rows_share
    return out, scatter(g_table, indices, g_rows, op="add", **params)


def _shares(
    out: jax.Array,
    table: jax.Array,
    indices: jax.Array,
    rows: jax.Array,
    *,
    indexing: Indexing,
    request: Request,
) -> tuple[jax.Array, jax.Array]:
    """As in JAX, values that tie for the minimum or maximum share its derivative equally."""
    params: dict[str, Any] = {"indexing": indexing, "request": request}
    out, table, rows = jax.lax.stop_gradient((out, table, rows))
    # A NaN equals nothing, so it keeps the table's derivative, which is right if no row touched it.
    table_wins = (table == out) | (jnp.isnan(table) & jnp.isnan(out))
    rows_win = rows == _take_or_zero(out, indices, **params)
    size = table.shape[indexing.axis]
    winners = segment_sum(rows_win.astype(jnp.int32), indices, size=size, **params)
    ties = jnp.maximum(winners + table_wins.astype(jnp.int32), 1)
    share = (1 / ties.astype(jnp.promote_types(out.dtype, jnp.float32))).astype(out.dtype)
    rows_share = _take_or_zero(share, indices, **params)
    return jnp.where(table_wins, share, 0), jnp.where(rows_win, rows_share, 0)


def _scatter_transpose(
    g: Any, table: Any, indices: jax.Array, rows: Any, *, op: ReduceOp, **params: Any
) -> list[Any]:
    if op != "add":
        raise TypeError(f'scatter_reduce is linear only with op="add"; got {op!r}')
    if isinstance(g, ad.Zero):
        return [None] * 3
    return [
        g if ad.is_undefined_primal(table) else None,
        None,
        _take_or_zero(g, indices, **params) if ad.is_undefined_primal(rows) else None,
    ]


ad.defjvp(take.primitive, _take_jvp, None)
ad.defjvp(segment_sum.primitive, lambda g, _, ids, **params: segment_sum(g, ids, **params), None)
ad.primitive_jvps[scatter.primitive] = _scatter_jvp
ad.primitive_transposes[take.primitive] = _take_transpose
ad.primitive_transposes[segment_sum.primitive] = _segment_sum_transpose
ad.primitive_transposes[scatter.primitive] = _scatter_transpose


def _batch(
    call: Indexed,
    axis_data: Any,
    operands: Sequence[jax.Array],
    mapped_axes: Sequence[int | None],
    *,
    indexing: Indexing,
    **params: Any,
) -> tuple[jax.Array, int | None]:
    """A mapped axis joins `batch` if the indices have it too, and else `outer` or `picks`."""
    if all(axis is None for axis in mapped_axes):
        return call(*operands, indexing=indexing, **params), None

    def at(position: int, i: int) -> jax.Array:
        array, axis = operands[i], mapped_axes[i]
        if axis is None:
            array = batching.broadcast(array, axis_data.size, 0, axis_data.explicit_mesh_axis)
        return jnp.moveaxis(array, axis or 0, position)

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
