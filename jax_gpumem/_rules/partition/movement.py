"""The factors of the ops that move data, and of `quantize`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jax_gpumem._indexing import Indexing, ReduceOp
from jax_gpumem._rules.fp8.quantize import quantize_p
from jax_gpumem._rules.indexed import scatter, segment_sum, take
from jax_gpumem._rules.indexed.one_hot import one_hot_p, within_mode
from jax_gpumem._rules.partition.blocks import labels_of_scales
from jax_gpumem._rules.partition.factors import Factors, Label, Labels, Operand, describes, in_order
from jax_gpumem._rules.partition.shard import Shard
from jax_gpumem._rules.permute import permute_p
from jax_gpumem._rules.request import Request
from jax_gpumem._scaling import Block, quantized

_SIZE = "size"


@describes(permute_p)
def _permute(x: ShapedArray, *, axes: tuple[int, ...]) -> Factors:
    def local(_: Shard, request: Request, x: jax.Array) -> jax.Array:
        return permute_p.bind(x, axes=axes, request=request)

    return Factors(in_order(range(x.ndim)), [axes], local)


@describes(quantize_p)
def _quantize(x: ShapedArray, *, block: Block, dtype: np.dtype) -> Factors:
    """The kernel needs whole blocks. XLA can share one that spans an axis, through a maximum."""
    sizes = enumerate((*[1] * (x.ndim - 2), *block))
    granules: dict[Label, int] = {axis: size for axis, size in sizes if isinstance(size, int)}
    labels = [axis if axis in granules else None for axis in range(x.ndim)]
    scales = labels_of_scales(labels, block.counts(x.shape))
    spanned = [axis for axis in granules if axis not in scales]

    def local(shard: Shard, request: Request, x: jax.Array) -> Any:
        if shared := tuple(name for axis in spanned for name in shard.layout.axes(axis)):
            largest = functools.partial(lax.pmax, axis_name=shared)
            return quantized(x, Block.within(x.shape, *block), dtype, largest)
        return quantize_p.bind(x, block=block, dtype=dtype, request=request)

    return Factors(in_order(labels), [labels, scales], local, granules, finer_in_xla=spanned)


@describes(take.primitive)
def _take(table: ShapedArray, indices: ShapedArray, *, indexing: Indexing, fill: bytes) -> Factors:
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


@describes(segment_sum.primitive)
def _segment_sum(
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


@describes(scatter.primitive)
def _scatter(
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


@describes(one_hot_p)
def _one_hot(zeros: ShapedArray, *_: ShapedArray, mode: Any, **params: Any) -> Factors:
    rows = range(zeros.ndim - 1)

    def local(shard: Shard, request: Request, indices: jax.Array, updates: jax.Array) -> jax.Array:
        own = within_mode(indices, zeros.shape[-1], mode) - shard.start(_SIZE)
        part = jnp.zeros((*updates.shape[:-1], shard.size(_SIZE)), zeros.dtype)
        drop = lax.GatherScatterMode.FILL_OR_DROP
        return one_hot_p.bind(part, own, updates, mode=drop, request=request, **params)

    operands = Operand(1, [*rows, None, None]), Operand(2, [*rows, None])
    return Factors(operands, [[*rows, _SIZE]], local, is_worth_a_move=False)


def _labels(
    table_rank: int, indices_rank: int, indexing: Indexing, splits_size: bool, splits_picks: bool
) -> tuple[Labels, Labels, Labels]:
    """Those of the table, the indices and the rows."""
    before, after = range(indexing.axis), range(indexing.axis + 1, table_rank)
    picks = [
        f"pick {i}" if splits_picks else None for i in range(indexing.batch_rank, indices_rank)
    ]
    table = [*before, _SIZE if splits_size else None, *after]
    return table, [*before[: indexing.batch_rank], *picks], [*before, *picks, *after]


def _within(shard: Shard, indices: jax.Array, indexing: Indexing) -> tuple[jax.Array, Indexing]:
    """Counted from this device's first row. Those of other devices are then out of range."""
    if not shard.is_split(_SIZE):
        return indices, indexing
    size = shard.layout.sizes[_SIZE]
    if indexing.from_end and indices.dtype.kind == "i":
        indices = jnp.where(indices < 0, indices + size, indices)
    how = dataclasses.replace(indexing, from_end=False, indices_are_sorted=False, take_clamps=False)
    return indices - jnp.asarray(shard.start(_SIZE)).astype(indices.dtype), how


def _can_add(dtype: np.dtype) -> bool:
    """Whether an all-reduce takes it."""
    return jnp.issubdtype(dtype, jnp.number) and dtype.itemsize > 1


def _indexed(factors: Factors) -> Factors:
    arrays = (*(x.labels for x in factors.operands), *factors.results)
    # Padding among the indices could break the caller's promises about them.
    granules = {x: 1 for labels in arrays for x in labels}
    operands = [x._replace(is_indices=x.source == 1) for x in factors.operands]
    return dataclasses.replace(
        factors, operands=operands, granules=granules, keeps_shared_splits=False
    )
