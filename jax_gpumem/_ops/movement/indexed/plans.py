"""Which kernel runs each primitive. Each function takes its operands' types, then its result's."""

import functools

import jax
import numpy as np
from jax.core import ShapedArray

from jax_gpumem._core.kernel_op import Plan
from jax_gpumem._ops.movement import against_xla
from jax_gpumem._ops.movement.cuda import bulk_scatter, move, sorted_reduce
from jax_gpumem._ops.movement.cuda.arithmetic import Arithmetic
from jax_gpumem._ops.movement.indexing import Indexing, ReduceOp


def take(
    table: ShapedArray, indices: ShapedArray, out: ShapedArray, *, indexing: Indexing, fill: bytes
) -> Plan | None:
    value = np.frombuffer(fill, out.dtype).reshape(())
    if table.size == 0 or out.size == 0:
        return None
    sizes = indexing.sizes(table.shape, indices.shape)
    kernel = functools.partial(move.take, out=_plain(out), indexing=indexing, fill=value)
    return Plan(
        lambda table, indices: kernel(table, indexing.for_take(indices, sizes.size)),
        functools.partial(against_xla.take, out, sizes.inner * table.dtype.itemsize),
    )


def segment_sum(
    rows: ShapedArray, indices: ShapedArray, out: ShapedArray, *, indexing: Indexing, size: int
) -> Plan | None:
    arithmetic = Arithmetic.of("add", out.dtype)
    if rows.size == 0 or size == 0:
        return None
    sizes = indexing.sizes(out.shape, indices.shape)
    sorted_reduce.check_sizes(sizes)
    return Plan(
        lambda rows, indices: sorted_reduce.reduce(
            _plain(out), indices, rows, indexing, arithmetic
        ),
        functools.partial(against_xla.segment_sum, rows, sizes.inner * out.dtype.itemsize),
    )


def scatter(
    table: ShapedArray,
    indices: ShapedArray,
    rows: ShapedArray,
    _: ShapedArray,
    *,
    indexing: Indexing,
    op: ReduceOp,
) -> Plan | None:
    arithmetic = Arithmetic.of(op, table.dtype)
    if rows.size == 0 or table.size == 0:
        return None
    sizes = indexing.sizes(table.shape, indices.shape)
    row_bytes = sizes.inner * table.dtype.itemsize
    if why := bulk_scatter.why_not(arithmetic, row_bytes):
        sorted_reduce.check_sizes(sizes)
    kernel = sorted_reduce.reduce if why else bulk_scatter.scatter
    return Plan(
        functools.partial(kernel, indexing=indexing, arithmetic=arithmetic),
        functools.partial(against_xla.scatter, rows, row_bytes, op),
        notes=f"; it sorts the indices, because {why}" if why else "; it uses bulk reductions",
    )


def _plain(aval: ShapedArray) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)
