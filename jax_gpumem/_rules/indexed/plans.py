"""Which kernel runs each primitive. Each function takes its operands' types, then its result's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jax_gpumem._cuda.movement import bulk_scatter, move, sorted_reduce
from jax_gpumem._cuda.movement.arithmetic import Arithmetic
from jax_gpumem._indexing import Indexing, ReduceOp
from jax_gpumem._rules import movement_verdicts as verdicts
from jax_gpumem._rules.movement_choice import Plan, without_a_kernel


def take(
    table: ShapedArray, indices: ShapedArray, out: ShapedArray, *, indexing: Indexing, fill: bytes
) -> Plan:
    value = np.frombuffer(fill, out.dtype).reshape(())
    if table.size == 0 or out.size == 0:
        return without_a_kernel(lambda *_: jnp.full(out.shape, value))
    sizes = indexing.sizes(table.shape, indices.shape)
    kernel = functools.partial(move.take, out=_plain(out), indexing=indexing, fill=value)
    return Plan(
        lambda table, indices: kernel(table, indexing.for_take(indices, sizes.size)),
        verdicts.take(out, sizes.inner * table.dtype.itemsize),
    )


def segment_sum(
    rows: ShapedArray, indices: ShapedArray, out: ShapedArray, *, indexing: Indexing, size: int
) -> Plan:
    arithmetic = Arithmetic.of("add", out.dtype)
    if rows.size == 0 or size == 0:
        return without_a_kernel(lambda *_: jnp.zeros(out.shape, out.dtype))
    sizes = indexing.sizes(out.shape, indices.shape)
    sorted_reduce.check_sizes(sizes)
    return Plan(
        lambda rows, indices: sorted_reduce.reduce(
            _plain(out), indices, rows, indexing, arithmetic
        ),
        verdicts.segment_sum(rows, sizes.inner * out.dtype.itemsize),
    )


def scatter(
    table: ShapedArray,
    indices: ShapedArray,
    rows: ShapedArray,
    _: ShapedArray,
    *,
    indexing: Indexing,
    op: ReduceOp,
) -> Plan:
    arithmetic = Arithmetic.of(op, table.dtype)
    if rows.size == 0 or table.size == 0:
        return without_a_kernel(lambda table, *_: table)
    sizes = indexing.sizes(table.shape, indices.shape)
    row_bytes = sizes.inner * table.dtype.itemsize
    if why := bulk_scatter.why_not(arithmetic, row_bytes):
        sorted_reduce.check_sizes(sizes)
    kernel = sorted_reduce.reduce if why else bulk_scatter.scatter
    return Plan(
        functools.partial(kernel, indexing=indexing, arithmetic=arithmetic),
        verdicts.scatter(rows, row_bytes, op),
        f"it sorts the indices, because {why}" if why else "it uses bulk reductions",
    )


def _plain(aval: ShapedArray) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)
