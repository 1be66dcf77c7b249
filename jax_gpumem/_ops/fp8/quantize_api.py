import jax
import jax.numpy as jnp
from jax.core import max_dim
from jax.typing import ArrayLike, DTypeLike

from jax_gpumem._core.arguments import array_like, dtype_of
from jax_gpumem._core.request import Request
from jax_gpumem._ops.fp8.block_shapes import BlockShape, block_of
from jax_gpumem._ops.fp8.quantize import quantize_p
from jax_gpumem._ops.fp8.scaling import BLOCK, FP8
from jax_gpumem._options import Implementation


def quantize(
    x: ArrayLike,
    block_shape: BlockShape,
    dtype: DTypeLike = jnp.float8_e4m3fn,
    *,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The fp8 values and the float32 scales of `x`, for `scaled_matmul`.

    Each block's scale takes its largest finite magnitude to the largest of `dtype`. A block of
    zeros has the scale 1. NaN and infinity become NaN, and do not affect their block's scale.

    Args:
      x: floats of shape `[..., rows, K]`.
      block_shape: the rows and columns that share a scale, such as `(1, 128)` or `(128, 128)`. None
        stands for a whole axis. A size other than 128 must divide its axis, or cover it.
      dtype: `float8_e4m3fn` or `float8_e5m2`.

    Returns:
      Values of the shape of `x`, and scales with one row and column for each of the blocks.
    """
    request, x = Request.of("quantize", implementation), array_like("quantize", "x", x)
    dtype = dtype_of("quantize", "dtype", dtype)
    if dtype not in FP8:
        raise TypeError(f"quantize's dtype must be float8_e4m3fn or float8_e5m2; got {dtype}")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"quantize takes floats for x; got {x.dtype}")
    if x.ndim < 2:
        raise ValueError(f"quantize's x needs the shape [..., rows, K]; got {x.shape}")
    block = block_of("quantize", "block_shape", block_shape, x.shape)
    for size, extent in zip(block, x.shape[-2:], strict=True):
        # The scales' shape alone could pass for that of other blocks, which do divide the axis.
        if size not in (BLOCK, max_dim(extent, 1)) and extent % size != 0:
            raise ValueError(
                f"quantize needs each size in block_shape to be {BLOCK} or to divide its axis; got"
                f" {size} for an axis of {extent}"
            )
    values, scales = quantize_p.bind(x, block=block, dtype=dtype, request=request)
    return values, scales
