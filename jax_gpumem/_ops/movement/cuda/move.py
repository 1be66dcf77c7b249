"""The kernels of ffi/kernels/movement/move.cuh."""

import math
import struct
from collections.abc import Sequence

import jax
import numpy as np

from jax_gpumem._cuda.buffer_kernel import (
    MAX_VECTOR_BYTES,
    BufferKernel,
    ceil_div,
    divisor,
    strided,
    widest_vector,
)
from jax_gpumem._cuda.type_names import TYPE_NAMES
from jax_gpumem._ops.movement.indexing import Indexing, RowSizes

_THREADS = 256
# Narrow units need more loads in flight to cover the same latency.
_WIDE_UNITS_PER_THREAD, _NARROW_UNITS_PER_THREAD = 2, 8


def _mover(type_: str, unit_bytes: int, units: int, shape: Sequence[int]) -> BufferKernel:
    """`type_` has a `{}` where the `Mover` goes."""
    wide = unit_bytes == MAX_VECTOR_BYTES
    per_thread = _WIDE_UNITS_PER_THREAD if wide else _NARROW_UNITS_PER_THREAD
    return BufferKernel(
        header="movement/move.cuh",
        type=type_.format(f"Mover<{unit_bytes}, {_THREADS}, {per_thread}>"),
        shape=shape,
        blocks=ceil_div(units, _THREADS * per_thread),
        threads=_THREADS,
    )


def row_pairing(sizes: RowSizes, from_end: bool) -> tuple[int, ...]:
    """The fields of a `RowPairing`."""
    return *divisor(sizes.outer), *divisor(sizes.picks), sizes.size, sizes.size if from_end else 0


def copy(x: jax.Array, out: jax.ShapeDtypeStruct) -> jax.Array:
    size = x.size * x.dtype.itemsize
    return _mover("Copy<{}>", MAX_VECTOR_BYTES, ceil_div(size, MAX_VECTOR_BYTES), [size])(
        x, out=out
    )


def permute(
    x: jax.Array,
    out: jax.ShapeDtypeStruct,
    sizes: Sequence[int],
    strides: Sequence[int],
    run_bytes: int,
) -> jax.Array:
    """Gathers runs of `run_bytes`, from an array of them that has these sizes and strides."""
    unit = widest_vector(run_bytes)
    if (per_run := run_bytes // unit) > 1:
        sizes, strides = [*sizes, per_run], [*(stride * per_run for stride in strides), 1]
    units = math.prod(sizes)
    kernel = _mover(f"Permute<{{}}, {len(sizes)}>", unit, units, [units, *strided(sizes, strides)])
    return kernel(x, out=out)


def take(table: jax.Array, indices: jax.Array, indexing: Indexing, fill: np.ndarray) -> jax.Array:
    out = jax.ShapeDtypeStruct(indexing.rows_shape(table.shape, indices.shape), table.dtype)
    sizes = indexing.sizes(table.shape, indices.shape)
    row_bytes = sizes.inner * table.dtype.itemsize
    unit = widest_vector(row_bytes)
    units = sizes.rows * row_bytes // unit
    shape = [
        units,
        *divisor(row_bytes // unit),
        *row_pairing(sizes, indexing.from_end),
        *struct.unpack("2Q", fill.tobytes() * (MAX_VECTOR_BYTES // fill.itemsize)),
    ]
    kernel = _mover(f"Take<{{}}, {TYPE_NAMES[indices.dtype.name]}>", unit, units, shape)
    return kernel(table, indices, out=out)
