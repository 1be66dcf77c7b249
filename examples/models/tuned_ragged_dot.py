"""`lax.ragged_dot` on tokamax's Mosaic kernels.

The configs are the usual winners in the H100 tuning records that tokamax ships, where its default
tile of 64 by 64 is never the best. Its Triton kernels need a newer Triton than PyTorch 2.11 allows.
"""

from typing import Any

import jax

# The public `tokamax.ops.gpu` would import the Triton kernels too.
from tokamax._src.ops.ragged_dot.pallas_mosaic_gpu import Config, PallasMosaicGpuRaggedDot

_TILE = {"block_m": 128, "block_n": 64, "block_k": 128, "split_k": 1}
_OVER_EACH_GROUP = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])


# Under `jit`, a kernel is lowered once for each shape, and not again for each layer.
@jax.jit
def _product(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    op = PallasMosaicGpuRaggedDot(config=Config(**_TILE, num_stages=4, grid_tile_width=8))
    return op(rows, weights, group_sizes=sizes)


@jax.jit
def _weights_gradient(rows: jax.Array, cotangent: jax.Array, sizes: jax.Array) -> jax.Array:
    op = PallasMosaicGpuRaggedDot(config=Config(**_TILE, num_stages=2))
    return op(rows, cotangent, group_sizes=sizes, ragged_dot_dimension_numbers=_OVER_EACH_GROUP)


# tokamax's own gradient would go back to the default config.
@jax.custom_vjp
def ragged_dot(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    return _product(rows, weights, sizes)


def _forward(*operands: jax.Array) -> Any:
    return ragged_dot(*operands), operands


def _backward(operands: Any, cotangent: jax.Array) -> Any:
    rows, weights, sizes = operands
    return _product(cotangent, weights.mT, sizes), _weights_gradient(rows, cotangent, sizes), None


ragged_dot.defvjp(_forward, _backward)
