"""The kernels of ffi/kernels/fp8/quantize.cuh."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_gpumem._cuda.buffer_kernel import BufferKernel, ceil_div, divisor
from jax_gpumem._cuda.type_names import OWN_TYPE_NAMES
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm.support import DTYPES, SIZE_LIMIT
from jax_gpumem._ops.fp8.scaling import BLOCK, FP8, Block, largest_magnitudes

_HEADER = "fp8/quantize.cuh"
_PIECE = 8
_TILE_THREADS = (BLOCK // _PIECE) ** 2
# CTAs per SM, by element size. With fewer, too few loads are in flight while others compute.
_TILES_PER_SM = {2: 3, 4: 2}
_PIECES_PER_THREAD = 4
_MAX_ROW_THREADS = 512


def plan(
    x: jax.core.ShapedArray, block: Block, dtype: np.dtype, transposed: bool
) -> Callable[[jax.Array], list[jax.Array]]:
    """`transposed` says that `x` is stored with its last two axes swapped."""
    if x.dtype not in DTYPES:
        raise Obstacle(f"the input is {x.dtype}, not bfloat16, float16 or float32")
    *_, rows, columns = x.shape
    types = f"{OWN_TYPE_NAMES[x.dtype.name]}, Dtype::{('E4M3', 'E5M2')[FP8.index(dtype)]}"
    results = (
        jax.ShapeDtypeStruct(x.shape, dtype),
        jax.ShapeDtypeStruct(block.counts(x.shape), jnp.float32),
    )
    is_tile_wide = block.columns == min(BLOCK, columns)
    if is_tile_wide and block.rows == 1:
        sharing = "ROW_OF_TILE"
    elif is_tile_wide and block.rows == min(BLOCK, rows):
        sharing = "TILE"
    elif block == (rows, columns) and rows > 1:
        sharing = "MATRIX"
    elif block == (1, columns):
        return functools.partial(_by_rows(x, types).write, results=results)
    else:
        raise Obstacle(
            f"the blocks are {block.rows} x {block.columns}, and the kernels take 1 x {BLOCK},"
            f" {BLOCK} x {BLOCK}, whole rows and whole matrices"
        )
    kernel = _by_tiles(x, types, sharing, transposed)

    def run(x: jax.Array) -> list[jax.Array]:
        largest = [largest_magnitudes(x, block)] if sharing == "MATRIX" else []
        return kernel.write(x.mT if transposed else x, *largest, results=results)

    return run


def _by_tiles(x: jax.core.ShapedArray, types: str, sharing: str, transposed: bool) -> BufferKernel:
    *batch, rows, columns = x.shape
    if sharing == "ROW_OF_TILE" and not transposed:
        batch, rows = [], x.size // columns
    is_aligned = columns % _PIECE == 0 and not (transposed and rows % _PIECE)
    down, across = ceil_div(rows, BLOCK), ceil_div(columns, BLOCK)
    return BufferKernel(
        header=_HEADER,
        type=f"QuantizeTiles<{types}, Sharing::{sharing}, {transposed:d}, {is_aligned:d}>",
        shape=(rows, columns, *divisor(down), *divisor(across)),
        blocks=_checked(math.prod(batch) * down * across),
        threads=_TILE_THREADS,
        shared_bytes=_TILE_THREADS // 8,
        min_blocks=_TILES_PER_SM[x.dtype.itemsize] if is_aligned else 1,
    )


def _by_rows(x: jax.core.ShapedArray, types: str) -> BufferKernel:
    columns = x.shape[-1]
    wanted = ceil_div(columns, _PIECE * _PIECES_PER_THREAD)
    threads = min(max(32, 1 << (wanted - 1).bit_length()), _MAX_ROW_THREADS)
    return BufferKernel(
        header=_HEADER,
        type=f"QuantizeRows<{types}, {columns % _PIECE == 0:d}, {threads}>",
        shape=(columns,),
        blocks=_checked(x.size // columns),
        threads=threads,
        shared_bytes=threads // 8,
        min_blocks=1,
    )


def _checked(blocks: int) -> int:
    if blocks >= SIZE_LIMIT:
        raise Obstacle("it would need 2^31 CTAs or more")
    return blocks
