"""Where the data-movement kernels run by default. The limits were measured on Hopper.

Each function is a `Plan.why_default`: it gives the reason, or raises an `Obstacle`.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax.core import ShapedArray

from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.movement.permutation import simplify

_MIB = 2**20
_VECTOR_BYTES = 16


def permute(x: ShapedArray, axes: Sequence[int]) -> str:
    merged, run_bytes = simplify(x.shape, axes, x.dtype.itemsize)
    if run_bytes != x.dtype.itemsize or not merged:
        raise Obstacle("XLA is as fast where rows stay whole, and can fuse the op")
    row_bytes = x.dtype.itemsize * math.gcd(
        merged[-1].size, next(axis.size for axis in merged if axis.stride == 1)
    )
    if row_bytes % 8:
        raise Obstacle("XLA is as fast unless rows are a multiple of 8 bytes")
    return _by_size(x, 256 * _MIB)


def take(out: ShapedArray, row_bytes: int) -> str:
    _check_rows(row_bytes, 64)
    return _by_size(out, 64 * _MIB)


def segment_sum(rows: ShapedArray, row_bytes: int) -> str:
    if jnp.issubdtype(rows.dtype, jnp.inexact):
        return "XLA's sum would differ from run to run"
    _check_rows(row_bytes, 512)
    return _by_size(rows, 64 * _MIB)


def scatter(rows: ShapedArray, row_bytes: int, op: str) -> str:
    if op != "add":
        raise Obstacle(f'the kernel has not been timed on "{op}"')
    if jnp.issubdtype(rows.dtype, jnp.inexact) and rows.dtype.itemsize >= 4:
        raise Obstacle("XLA is as fast, unless the indices are sorted or skewed")
    return segment_sum(rows, row_bytes)


def _check_rows(row_bytes: int, least: int) -> None:
    if row_bytes % _VECTOR_BYTES or row_bytes < least:
        raise Obstacle(f"XLA is as fast unless rows are aligned and {least} bytes or more")


def _by_size(array: ShapedArray, least: int) -> str:
    if array.size * array.dtype.itemsize < least:
        raise Obstacle(f"XLA is as fast below {least // _MIB} MiB")
    return "measured ahead of XLA on arrays like this, on Hopper"
