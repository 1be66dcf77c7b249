import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_gpumem._options import Implementation
from jax_gpumem._rules.fp8.quantize import quantize_p
from jax_gpumem._rules.request import Request
from jax_gpumem._scaling import BLOCK, FP8, Block, block_size


def quantize(
    x: ArrayLike,
    block_shape: Sequence[int | None],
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
    request, x, dtype = Request.of("quantize", implementation), jnp.asarray(x), np.dtype(dtype)
    if dtype not in FP8:
        raise TypeError(f"quantize's dtype must be float8_e4m3fn or float8_e5m2; got {dtype}")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"quantize takes floats; got {x.dtype}")
    if x.ndim < 2:
        raise ValueError(f"quantize needs the shape [..., rows, K]; got {x.shape}")
    if np.shape(block_shape) != (2,):  # type: ignore[arg-type]
        raise ValueError(f"block_shape needs two sizes, rows and columns; got {block_shape!r}")
    block = Block(*map(_checked_size, block_shape, x.shape[-2:]))
    values, scales = quantize_p.bind(x, block=block, dtype=dtype, request=request)
    return values, scales


def _checked_size(given: int | None, extent: int) -> int:
    if given is not None and not hasattr(given, "__index__"):
        raise TypeError(f"block_shape takes integers and None; got {given!r}")
    if given is not None and given < 1:
        raise ValueError(f"block_shape's sizes must be at least 1; got {given}")
    if not isinstance(extent, int):
        if given not in (None, 1, BLOCK):
            raise ValueError(f"a symbolic axis takes blocks of 1, {BLOCK} or None; got {given}")
        return given or extent
    whole = max(extent, 1)
    size = whole if given is None else min(operator.index(given), whole)
    # The scales' shape is all that tells `scaled_matmul` where the blocks are.
    if extent and (read := block_size(extent, -(-extent // size))) != size:
        raise ValueError(
            f"blocks of {size} along an axis of {extent} give scales that scaled_matmul would"
            f" {f'take for blocks of {read}' if read else 'refuse'}; use {BLOCK}, or pad the axis"
        )
    return size
