import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gpumem._core.arguments import array_like, dtype_of
from jax_gpumem._core.request import Request
from jax_gpumem._core.varying import varying_alike
from jax_gpumem._fusion.api import check_callable, fuse_tree
from jax_gpumem._fusion.primitive import Products
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.op import gemm_request
from jax_gpumem._ops.fp8.block_shapes import BlockShape, block_of_scales
from jax_gpumem._ops.fp8.exponents import Factor, as_factor, multiplier, normalized_rows
from jax_gpumem._ops.fp8.op import SCALED
from jax_gpumem._ops.fp8.primitive import Scaling
from jax_gpumem._ops.fp8.scaling import FP8, spread
from jax_gpumem._ops.movement.indices import integers
from jax_gpumem._ops.ragged.forms import as_int32
from jax_gpumem._options import Implementation

Epilogue = Callable[[jax.Array], Any]


def scaled_matmul(
    lhs: ArrayLike,
    rhs: ArrayLike,
    lhs_scales: ArrayLike,
    rhs_scales: ArrayLike,
    preferred_element_type: DTypeLike = jnp.float32,
    *,
    lhs_block_shape: BlockShape | None = None,
    rhs_block_shape: BlockShape | None = None,
    epilogue: Epilogue | None = None,
    implementation: Implementation | None = None,
    config: GemmConfig | None = None,
) -> Any:
    """`(lhs * lhs_scales) @ (rhs * rhs_scales).mT`, where each scale covers a block of values.

    Args:
      lhs, rhs: `float8_e4m3fn` or `float8_e5m2`, of shapes `[..., M, K]` and `[..., N, K]`. Batch
        axes broadcast.
      lhs_scales, rhs_scales: float32, as from `quantize`. Each is a scalar, or has a row and a
        column for each of its operand's blocks. So `[M, 1]` is per row, `[M, ceil(K / 128)]` per
        1 x 128 and `[ceil(M / 128), ceil(K / 128)]` per 128 x 128. Other counts are taken to divide
        their axis.
      lhs_block_shape, rhs_block_shape: the rows and columns that share a scale, as for `quantize`.
        One is needed where the scales' shape does not tell: two scales along an axis of 192 could
        be for blocks of 128 or of 96.
      epilogue: a function of the float32 product, as for `fused_matmul`. It may close over arrays.
      implementation, config: as for `matmul`.
    """
    request = gemm_request("scaled_matmul", implementation, config)
    sides = (
        _Side(request.op, "lhs", lhs, lhs_scales, lhs_block_shape),
        _Side(request.op, "rhs", rhs, rhs_scales, rhs_block_shape),
    )
    batches = [x.values.shape[:-2] for x in sides]
    try:
        batch = jnp.broadcast_shapes(*batches)
    except ValueError:
        raise ValueError(
            f"scaled_matmul's batch axes {batches[0]} and {batches[1]} do not broadcast"
        ) from None
    for side in sides:
        if side.values.ndim > 2:
            side.values = _with_batch(side.values, batch)
    return _multiply(request, sides, [], epilogue, preferred_element_type)


def scaled_ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    lhs_scales: ArrayLike,
    rhs_scales: ArrayLike,
    group_sizes: ArrayLike,
    preferred_element_type: DTypeLike = jnp.float32,
    *,
    lhs_block_shape: BlockShape | None = None,
    rhs_block_shape: BlockShape | None = None,
    epilogue: Epilogue | None = None,
    implementation: Implementation | None = None,
    config: GemmConfig | None = None,
) -> Any:
    """`scaled_matmul` of each group of the rows of `lhs` [M, K] with its own `rhs` [G, N, K].

    The group sizes are as in `ragged_dot`.
    """
    request = gemm_request("scaled_ragged_dot", implementation, config)
    sides = (
        _Side(request.op, "lhs", lhs, lhs_scales, lhs_block_shape),
        _Side(request.op, "rhs", rhs, rhs_scales, rhs_block_shape),
    )
    sizes = integers(request.op, "group_sizes", group_sizes)
    shapes = sides[0].values.shape, sides[1].values.shape, sizes.shape
    if tuple(map(len, shapes)) != (2, 3, 1) or shapes[1][:1] != sizes.shape:
        raise ValueError(
            "scaled_ragged_dot needs shapes [rows, k], [groups, n, k] and [groups]; got"
            " {}, {} and {}".format(*shapes)
        )
    return _multiply(request, sides, [as_int32(sizes)], epilogue, preferred_element_type)


class _Side:
    """An operand, and scales of its rank."""

    def __init__(
        self,
        op: str,
        name: str,
        values: ArrayLike,
        scales: ArrayLike,
        block_shape: BlockShape | None,
    ) -> None:
        self.values = array_like(op, name, values)
        scales = array_like(op, f"{name}_scales", scales)
        if self.values.dtype not in FP8:
            raise TypeError(
                f"{op}'s {name} must be float8_e4m3fn or float8_e5m2, as from quantize; got"
                f" {self.values.dtype}"
            )
        if self.values.ndim < 2:
            raise ValueError(
                f"{op}'s {name} needs the shape [..., rows, K]; got {self.values.shape}"
            )
        if not jnp.issubdtype(scales.dtype, jnp.floating):
            raise TypeError(f"{op}'s {name}_scales must be floats; got {scales.dtype}")
        self.block = block_of_scales(op, name, self.values.shape, scales.shape, block_shape)
        self.scales = lax.broadcast_to_rank(scales.astype(jnp.float32), self.values.ndim)

    def per_row(self, x: jax.Array) -> jax.Array:
        """Repeats what there is one of for each row of blocks."""
        return spread(x, self.block, self.values.shape)


def _with_batch(x: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(x, batch + x.shape[-2:])


def _multiply(
    request: Request,
    sides: tuple[_Side, _Side],
    sizes: list[jax.Array],
    epilogue: Epilogue | None,
    dtype: DTypeLike,
) -> Any:
    lhs, rhs = sides
    if epilogue is not None:
        check_callable(f"{request.op}'s epilogue", epilogue)
    if lhs.values.shape[-1] != rhs.values.shape[-1]:
        raise ValueError(
            f"{request.op} contracts the last axis of both operands; got shapes"
            f" {lhs.values.shape} and {rhs.values.shape}"
        )
    dtype = dtype_of(request.op, "preferred_element_type", dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{request.op}'s preferred_element_type must be a float type; got {dtype}")

    # Scales that are the same all along K can wait for the epilogue, which knows no groups.
    late = [x for x in sides if x.scales.shape[-1] == 1 and not sizes]
    factor = _take_out_factor(lhs, rhs, late) if late else None
    lhs_block, rhs_block = (None if x in late else x.block for x in sides)
    scaling = Scaling(lhs_block, rhs_block, grouped=bool(sizes))
    scales = (_with_batch(x.scales, x.values.shape[:-2]) for x in sides if x not in late)
    a, b, *rest = varying_alike(lhs.values, rhs.values, *sizes, *scales)
    params = {"scaling": scaling, "request": request, "preferred_element_type": np.dtype("float32")}
    products = Products(SCALED, a, [b], params, rest)
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if epilogue is None and factor is None:
        return products.compute(preferred_element_type=dtype)[0]

    def finish(sums: jax.Array) -> Any:
        scaled = sums if factor is None else factor(sums)
        return scaled if epilogue is None else epilogue(scaled)

    return fuse_tree(products, finish, dtype)


def _take_out_factor(lhs: _Side, rhs: _Side, late: list[_Side]) -> Callable[[jax.Array], jax.Array]:
    """What the epilogue does to the sums, for the scales of the `late` sides.

    The other side's scales could take the sums out of float32's range before that. So each row of
    them also leaves a power of two to the epilogue.
    """
    largest_sum = math.prod(float(jnp.finfo(x.values.dtype).max) for x in (lhs, rhs))
    depth = lhs.values.shape[-1]
    largest_sum *= max(depth, 1) if isinstance(depth, int) else 2**31
    factors = []
    for side in (lhs, rhs):
        if side in late:
            factor = as_factor(side.scales)
        else:
            side.scales, factor = normalized_rows(side.scales, largest_sum)
        factor = Factor(*map(side.per_row, factor))
        factors.append(factor if side is lhs else Factor(*(x.mT for x in factor)))
    return multiplier(*factors)
