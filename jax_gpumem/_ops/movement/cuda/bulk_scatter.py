"""The kernel of ffi/kernels/movement/bulk_scatter.cuh."""

import dataclasses

import jax
import numpy as np

from jax_gpumem._cuda.buffer_kernel import MAX_VECTOR_BYTES, BufferKernel, ceil_div, divisor
from jax_gpumem._cuda.type_names import TYPE_NAMES
from jax_gpumem._ops.movement.cuda.arithmetic import Arithmetic
from jax_gpumem._ops.movement.cuda.move import row_pairing
from jax_gpumem._ops.movement.indexing import BITWISE, Indexing

_LANES = 32
_PIECE_BYTES = _LANES * MAX_VECTOR_BYTES
_SHARED_BYTES = _LANES * _PIECE_BYTES + MAX_VECTOR_BYTES


def why_not(arithmetic: Arithmetic, row_bytes: int) -> str | None:
    """Why a bulk reduction would not give JAX's result, or None if it would."""
    op, element = arithmetic.op, arithmetic.element
    if row_bytes % MAX_VECTOR_BYTES:
        return "rows are not a multiple of 16 bytes"
    if op in BITWISE:
        return None
    if element.kind in "iu":
        return None if element.itemsize >= 4 else "there is no bulk reduction of narrow integers"
    if op != "add":
        return "no bulk reduction compares floats as JAX does"
    return None if element.itemsize >= 4 else "a bulk reduction would round each partial sum"


def scatter(
    table: jax.Array,
    indices: jax.Array,
    rows: jax.Array,
    indexing: Indexing,
    arithmetic: Arithmetic,
) -> jax.Array:
    if arithmetic.op in BITWISE:
        arithmetic = dataclasses.replace(arithmetic, element=np.dtype(np.uint32))
    element = arithmetic.element
    dtype = f"Dtype::{element.kind.upper().replace('I', 'S')}{8 * element.itemsize}"
    sizes = indexing.sizes(table.shape, indices.shape)
    row_bytes = sizes.inner * table.dtype.itemsize
    pieces = ceil_div(row_bytes, _PIECE_BYTES)
    kernel = BufferKernel(
        header="movement/bulk_scatter.cuh",
        type=f"BulkScatter<{arithmetic.op_name}, {dtype}, {arithmetic.element_name},"
        f" {TYPE_NAMES[indices.dtype.name]}, {_SHARED_BYTES}>",
        shape=[sizes.rows, row_bytes, *divisor(pieces), *row_pairing(sizes, indexing.from_end)],
        blocks=ceil_div(sizes.rows, _LANES) * pieces,
        threads=_LANES,
        shared_bytes=_SHARED_BYTES,
    )
    return kernel(rows, indices, out=table)
