"""How the indexed ops split between devices."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jax_gpumem._core.partition.factors import Factors, Labels, Operand, in_order
from jax_gpumem._core.partition.shard import Shard
from jax_gpumem._core.request import Request
from jax_gpumem._ops.movement.indexed.one_hot import one_hot_p, within_mode
from jax_gpumem._ops.movement.indexed.primitives import scatter, segment_sum, take
from jax_gpumem._ops.movement.indexing import Indexing, ReduceOp

_SIZE = "size"


def take_axes(
    table: ShapedArray, indices: ShapedArray, *, indexing: Indexing, fill: bytes
) -> Factors:
    """With a part of the table, a device takes zeros for the rows that it lacks."""
    size = table.shape[indexing.axis]
    of_table, of_indices, of_rows = _labels(
        table.ndim, indices.ndim, indexing, splits_size=_can_add(table.dtype), splits_picks=True
    )

    def local(shard: Shard, request: Request, table: jax.Array, indices: jax.Array) -> jax.Array:
        own, how = _within(shard, indexing.for_take(indices, size), indexing)
        if not shard.is_split(_SIZE):
            return take.primitive.bind(table, own, indexing=how, fill=fill, request=request)
        zero = bytes(len(fill))
        rows = take.primitive.bind(table, own, indexing=how, fill=zero, request=request)
        if fill != zero:
            # On the first device, `own` counts from the start of the whole table.
            is_outside = shard.is_first_in_sum & ((own < 0) | (own >= size))
            others = [i for i, label in enumerate(of_rows) if label not in of_indices]
            value = np.frombuffer(fill, rows.dtype)[0]
            rows = jnp.where(jnp.expand_dims(is_outside, others), value, rows)
        return shard.total(rows)

    return _indexed(Factors(in_order(of_table, of_indices), [of_rows], local))


def segment_sum_axes(
    rows: ShapedArray, indices: ShapedArray, *, indexing: Indexing, size: int
) -> Factors:
    rank = len(indexing.table_shape(rows.shape, indices.shape, size))
    of_table, of_indices, of_rows = _labels(
        rank, indices.ndim, indexing, splits_size=True, splits_picks=_can_add(rows.dtype)
    )

    def local(shard: Shard, request: Request, rows: jax.Array, indices: jax.Array) -> jax.Array:
        own, how = _within(shard, indices, indexing)
        params = {"indexing": how, "size": shard.size(_SIZE), "request": request}
        return shard.total(segment_sum.primitive.bind(rows, own, **params))

    return _indexed(Factors(in_order(of_rows, of_indices), [of_table], local))


def scatter_axes(
    table: ShapedArray, indices: ShapedArray, _: ShapedArray, *, indexing: Indexing, op: ReduceOp
) -> Factors:
    adds = op == "add" and _can_add(table.dtype)
    labels = _labels(table.ndim, indices.ndim, indexing, splits_size=True, splits_picks=adds)

    def local(
        shard: Shard, request: Request, table: jax.Array, indices: jax.Array, rows: jax.Array
    ) -> jax.Array:
        own, how = _within(shard, indices, indexing)
        if shard.has_partial_sums:
            table = jnp.where(shard.is_first_in_sum, table, 0)
        params = {"indexing": how, "op": op, "request": request}
        return shard.total(scatter.primitive.bind(table, own, rows, **params))

    return _indexed(Factors(in_order(*labels), labels[:1], local))


def _labels(
    table_rank: int, indices_rank: int, indexing: Indexing, splits_size: bool, splits_picks: bool
) -> tuple[Labels, Labels, Labels]:
    """The labels of the table, the indices and the rows."""
    before, after = range(indexing.axis), range(indexing.axis + 1, table_rank)
    picks = [
        f"pick {i}" if splits_picks else None for i in range(indexing.batch_rank, indices_rank)
    ]
    table = [*before, _SIZE if splits_size else None, *after]
    return table, [*before[: indexing.batch_rank], *picks], [*before, *picks, *after]


def _within(shard: Shard, indices: jax.Array, indexing: Indexing) -> tuple[jax.Array, Indexing]:
    """Counts indices from this device's first row, so that other devices' rows are out of range."""
    if not shard.is_split(_SIZE):
        return indices, indexing
    size = shard.layout.sizes[_SIZE]
    if indexing.from_end and indices.dtype.kind == "i":
        indices = jnp.where(indices < 0, indices + size, indices)
    how = dataclasses.replace(indexing, from_end=False, indices_are_sorted=False, take_clamps=False)
    return indices - jnp.asarray(shard.start(_SIZE)).astype(indices.dtype), how


def _can_add(dtype: np.dtype) -> bool:
    """Whether an all-reduce can add this dtype."""
    return jnp.issubdtype(dtype, jnp.number) and dtype.itemsize > 1


def _indexed(factors: Factors) -> Factors:
    arrays = (*(x.labels for x in factors.operands), *factors.results)
    # Padding among the indices could break the caller's promises about them.
    granules = {x: 1 for labels in arrays for x in labels}
    operands = [x._replace(is_indices=x.source == 1) for x in factors.operands]
    return dataclasses.replace(
        factors, operands=operands, granules=granules, keeps_shared_splits=False
    )


def one_hot_axes(zeros: ShapedArray, *_: ShapedArray, mode: Any, **params: Any) -> Factors:
    rows = range(zeros.ndim - 1)

    def local(shard: Shard, request: Request, indices: jax.Array, updates: jax.Array) -> jax.Array:
        own = within_mode(indices, zeros.shape[-1], mode) - shard.start(_SIZE)
        part = jnp.zeros((*updates.shape[:-1], shard.size(_SIZE)), zeros.dtype)
        drop = lax.GatherScatterMode.FILL_OR_DROP
        return one_hot_p.bind(part, own, updates, mode=drop, request=request, **params)

    operands = Operand(1, [*rows, None, None]), Operand(2, [*rows, None])
    return Factors(operands, [[*rows, _SIZE]], local, is_worth_a_move=False)
