"""Picks the kernel for a permutation of axes, and launches ffi/kernels/movement/transpose.cuh."""

import math
from collections.abc import Sequence

import jax

from jax_gpumem._cuda.buffer_kernel import BufferKernel, ceil_div, divisor, strided, widest_vector
from jax_gpumem._ops.movement.cuda import move
from jax_gpumem._ops.movement.permutation import Axis, simplify

# By the size of an element: its C++ type, and a tile's side. Rows of 128 bytes measure 5% slower
# than rows of 256.
_TILES = {
    1: ("u8", 256),
    2: ("u16", 128),
    4: ("u32", 64),
    8: ("u64", 64),
    16: ("Vector<u32, 4>", 32),
}
_MIN_THREADS = 256
# With a shorter side, or in a smaller matrix, a tile would be mostly empty.
_MIN_TILED_SIDE, _MIN_TILED_BYTES = 8, 2048


def transpose(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    out = jax.ShapeDtypeStruct([x.shape[axis] for axis in axes], x.dtype)
    merged, run_bytes = simplify(x.shape, axes, x.dtype.itemsize)
    if not merged:
        return move.copy(x, out)
    across = next(i for i, axis in enumerate(merged) if axis.stride == 1)
    sides = merged[across].size, merged[-1].size
    fills_tiles = min(sides) >= _MIN_TILED_SIDE and math.prod(sides) * run_bytes >= _MIN_TILED_BYTES
    if run_bytes in _TILES and fills_tiles:
        return _tiled(merged, across, run_bytes)(x, out=out)
    sizes, strides = zip(*merged, strict=True)
    return move.permute(x, out, sizes, strides, run_bytes)


def _tiled(axes: Sequence[Axis], across: int, itemsize: int) -> BufferKernel:
    """`axes[across]` is contiguous in the source, and `axes[-1]` in the result."""
    element, side = _TILES[itemsize]
    rows, columns = axes[-1].size, axes[across].size
    out_strides = [math.prod(axis.size for axis in axes[i + 1 :]) for i in range(len(axes))]
    batch = [(*axes[i], out_strides[i]) for i in range(len(axes) - 1) if i != across]
    sizes, source_strides, destination_strides = zip(*batch or [(1, 0, 0)], strict=True)

    tile_rows, tile_columns = ceil_div(rows, side), ceil_div(columns, side)
    threads = max(_MIN_THREADS, 2 * side)
    load, store = (widest_vector(size * itemsize) // itemsize for size in (columns, rows))
    return BufferKernel(
        header="movement/transpose.cuh",
        type=f"Transpose<{element}, {side}, {load}, {store}, {len(sizes)}, {threads}>",
        shape=[
            *(rows, columns, axes[-1].stride, out_strides[across]),
            *(*divisor(tile_rows), *divisor(tile_columns)),
            *(*strided(sizes, source_strides), *strided(sizes, destination_strides)),
        ],
        blocks=tile_rows * tile_columns * math.prod(sizes),
        threads=threads,
        shared_bytes=side * side * itemsize,
    )
