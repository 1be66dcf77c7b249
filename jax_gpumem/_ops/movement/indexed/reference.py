"""What the primitives mean, in JAX's own operations."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from jax_gpumem._ops.movement.indexing import Indexing, ReduceOp, widened

_BITWISE = {"and": lax.bitwise_and, "or": lax.bitwise_or, "xor": lax.bitwise_xor}


def take(table: jax.Array, indices: jax.Array, *, indexing: Indexing, fill: bytes) -> jax.Array:
    value = np.frombuffer(fill, table.dtype)[0].item()
    if table.shape[indexing.axis] == 0:
        return lax.full_like(table, value, shape=indexing.rows_shape(table.shape, indices.shape))
    return _at(indexing, lambda at, **how: at.get(fill_value=value, **how))(table, indices)


def segment_sum(rows: jax.Array, indices: jax.Array, *, indexing: Indexing, size: int) -> jax.Array:
    # Axes that `vmap` added keep their explicit sharding.
    sharding = jax.typeof(rows).sharding
    leading = sharding.spec.partitions[: indexing.axis]
    zeros = jnp.zeros(
        indexing.table_shape(rows.shape, indices.shape, size),
        rows.dtype,
        out_sharding=sharding.update(spec=jax.P(*leading)) if any(leading) else None,
    )
    return scatter(zeros, indices, rows, indexing=indexing, op="add")


def scatter(
    table: jax.Array, indices: jax.Array, rows: jax.Array, *, indexing: Indexing, op: ReduceOp
) -> jax.Array:
    if op == "add" and indexing.xla_widens and is_narrow_float(table.dtype):
        wide_table, wide_rows = (lax.convert_element_type(x, np.float32) for x in (table, rows))
        return scatter(wide_table, indices, wide_rows, indexing=indexing, op=op).astype(table.dtype)
    method = "set" if op in _BITWISE else op
    update = _at(indexing, lambda at, rows, **how: getattr(at, method)(rows, **how))
    if op in _BITWISE:
        return _with_combiner(update, _BITWISE[op], table, indices, rows)
    return update(table, indices, rows)


def is_narrow_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def _at(indexing: Indexing, access: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Calls `access` on `table.at[...]` for each batch, with the rows if there are any."""

    def run(table: jax.Array, indices: jax.Array, *rows: jax.Array) -> jax.Array:
        axis = indexing.axis - indexing.batch_rank
        return access(
            table.at[*[slice(None)] * axis, _safe_to_narrow(indices, table.shape[axis])],
            *rows,
            mode="promise_in_bounds" if indexing.take_clamps else "fill",
            wrap_negative_indices=indexing.from_end,
            indices_are_sorted=indexing.indices_are_sorted,
            unique_indices=indexing.unique_indices,
        )

    return functools.reduce(lambda f, _: jax.vmap(f), range(indexing.batch_rank), run)


def _safe_to_narrow(indices: jax.Array, size: int) -> jax.Array:
    """JAX works in 32 bits where it can, and there a wider index can wrap into range."""
    indices = widened(indices, size)
    if indices.dtype.itemsize > 4:
        return jnp.clip(indices, -size - 1 if indices.dtype.kind == "i" else 0, size)
    return indices


def _with_combiner(
    set_rows: Callable[..., jax.Array], combine: Callable[..., jax.Array], *operands: jax.Array
) -> jax.Array:
    """XLA's scatter takes any combiner, but JAX offers no bitwise one."""
    element = jax.ShapeDtypeStruct((), operands[0].dtype)
    traced: Any = jax.make_jaxpr(set_rows)(*operands)
    changed = {"update_jaxpr": jax.make_jaxpr(combine)(element, element).jaxpr}
    eqns = [
        eqn.replace(params=eqn.params | changed) if eqn.primitive is primitives.scatter_p else eqn
        for eqn in traced.jaxpr.eqns
    ]
    (out,) = core.jaxpr_as_fun(traced.replace(jaxpr=traced.jaxpr.replace(eqns=eqns)))(*operands)
    return out
