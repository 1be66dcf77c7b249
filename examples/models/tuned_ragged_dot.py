"""`lax.ragged_dot` on tokamax's Mosaic kernels.

The configs are the usual winners in the H100 tuning records that tokamax ships, where its default
tile of 64 by 64 is never the best. Its Triton kernels need a newer Triton than PyTorch 2.11 allows.
"""

from typing import Any

import jax

# The public `tokamax.ops.gpu` would import the Triton kernels too.
from tokamax._src.ops.ragged_dot.pallas_mosaic_gpu import Config, PallasMosaicGpuRaggedDot

_TILE = {"block_m": 128, "block_n": 64, "block_k": 128, "split_k": 1}
_ROWS_BY_WEIGHTS = PallasMosaicGpuRaggedDot(config=Config(**_TILE, num_stages=4, grid_tile_width=8))
_ROWS_BY_ROWS = PallasMosaicGpuRaggedDot(config=Config(**_TILE, num_stages=2))
_OVER_EACH_GROUP = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])


# tokamax's own gradient would go back to the default config.
@jax.custom_vjp
def ragged_dot(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    return _ROWS_BY_WEIGHTS(rows, weights, group_sizes=sizes)


def _forward(*operands: jax.Array) -> Any:
    return ragged_dot(*operands), operands


def _backward(operands: Any, cotangent: jax.Array) -> Any:
    rows, weights, sizes = operands
    of_weights = _ROWS_BY_ROWS(
        rows, cotangent, group_sizes=sizes, ragged_dot_dimension_numbers=_OVER_EACH_GROUP
    )
    return ragged_dot(cotangent, weights.mT, sizes), of_weights, None


ragged_dot.defvjp(_forward, _backward)
