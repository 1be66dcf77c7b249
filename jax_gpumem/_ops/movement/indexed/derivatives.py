"""take and segment_sum are each other's transposes, and scatter's derivatives are made of them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_gpumem._core.request import Request
from jax_gpumem._ops.movement.indexed.primitives import scatter, segment_sum, take
from jax_gpumem._ops.movement.indexing import Indexing, ReduceOp


def _take_or_zero(table: jax.Array, indices: jax.Array, **params: Any) -> jax.Array:
    return take(table, indices, fill=bytes(table.dtype.itemsize), **params)


def _take_jvp(g: jax.Array, _: Any, indices: jax.Array, *, fill: bytes, **params: Any) -> jax.Array:
    return _take_or_zero(g, indices, **params)


def _take_transpose(
    g: Any, table: Any, indices: jax.Array, *, fill: bytes, **params: Any
) -> list[Any]:
    if isinstance(g, ad.Zero):
        return [ad.Zero(table.aval), None]
    size = table.aval.shape[params["indexing"].axis]
    return [segment_sum(g, indices, size=size, **params), None]


def _segment_sum_transpose(
    g: Any, rows: Any, indices: jax.Array, *, size: int, **params: Any
) -> list[Any]:
    if isinstance(g, ad.Zero):
        return [ad.Zero(rows.aval), None]
    return [_take_or_zero(g, indices, **params), None]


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
        return [
            ad.Zero(x.aval) if ad.is_undefined_primal(x) else None for x in (table, indices, rows)
        ]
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
