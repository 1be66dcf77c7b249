"""fp8 operands whose products are exact, and what the ops mean, in numpy."""

import jax.numpy as jnp
import numpy as np

from tests.helpers import integers

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
# Rows and columns that share a scale. None is a whole axis.
TENSOR, ROW, STRIP, TILE = (None, None), (1, None), (1, 128), (128, 128)


def _blocks_of(shape, block):
    """For each row and for each column, the number of its block."""
    return [np.arange(x) // (size or max(x, 1)) for x, size in zip(shape[-2:], block, strict=True)]


def operand(shape, block, dtype=E4M3, seed=0):
    """Small integers, and scales that are small powers of two."""
    counts = [x.max(initial=0) + 1 for x in _blocks_of(shape, block)]
    scales = 2.0 ** integers((*shape[:-2], *counts), np.float32, seed + 100, bound=2)
    return integers(shape, dtype, seed, bound=2), scales


def block_shapes(blocks):
    """As the products' keywords."""
    return dict(zip(("lhs_block_shape", "rhs_block_shape"), blocks, strict=True))


def spread(scales, block, shape):
    rows, columns = _blocks_of(shape, block)
    return np.asarray(scales)[..., rows[:, None], columns]


def dequantized(values, scales, block):
    return np.asarray(values).astype(np.float64) * spread(scales, block, values.shape)


def scales_of(x, block, dtype):
    x = np.asarray(x, np.float32)
    largest = np.where(np.isfinite(x), abs(x), 0)
    for axis, numbers in zip((-2, -1), _blocks_of(x.shape, block), strict=True):
        largest = np.maximum.reduceat(largest, np.unique(numbers, return_index=True)[1], axis)
    scales = largest * (1 / np.float32(jnp.finfo(dtype).max))
    return np.where(largest == 0, np.float32(1), np.maximum(scales, np.finfo(np.float32).tiny))


def rounded(x, block):
    """`x`, after a round trip through e4m3."""
    scales = scales_of(x, block, E4M3)
    values = np.asarray(x, np.float32) / spread(scales, block, x.shape)
    return dequantized(values.clip(-448, 448).astype(E4M3), scales, block)
