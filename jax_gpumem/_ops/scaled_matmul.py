import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._ops.epilogues import check_callable, fuse_tree
from jax_gpumem._ops.indices import integers
from jax_gpumem._options import Implementation
from jax_gpumem._ragged import as_int32
from jax_gpumem._rules.fp8.scaled import Scaling
from jax_gpumem._rules.fused import Products
from jax_gpumem._rules.request import Request
from jax_gpumem._rules.varying import varying_alike
from jax_gpumem._scaling import BLOCK, FP8, Block, block_size, spread

Epilogue = Callable[[jax.Array], Any]


def scaled_matmul(
    lhs: ArrayLike,
    rhs: ArrayLike,
    lhs_scales: ArrayLike,
    rhs_scales: ArrayLike,
    preferred_element_type: DTypeLike = jnp.float32,
    *,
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
        1 x 128 and `[ceil(M / 128), ceil(K / 128)]` per 128 x 128. Other counts must divide their
        axis.
      epilogue: a function of the float32 product, as for `fused_matmul`. It may close over arrays.
      implementation, config: as for `matmul`.
    """
    request = Request.of("scaled_matmul", implementation, config)
    sides = _Side("lhs", lhs, lhs_scales), _Side("rhs", rhs, rhs_scales)
    batches = [x.values.shape[:-2] for x in sides]
    try:
        batch = jnp.broadcast_shapes(*batches)
    except ValueError:
        raise ValueError(f"the batch axes {batches[0]} and {batches[1]} do not broadcast") from None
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
    epilogue: Epilogue | None = None,
    implementation: Implementation | None = None,
    config: GemmConfig | None = None,
) -> Any:
    """`scaled_matmul` of each group of the rows of `lhs` [M, K] with its own `rhs` [G, N, K].

    The group sizes are as in `ragged_dot`.
    """
    request = Request.of("scaled_ragged_dot", implementation, config)
    sides = _Side("lhs", lhs, lhs_scales), _Side("rhs", rhs, rhs_scales)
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

    def __init__(self, name: str, values: ArrayLike, scales: ArrayLike) -> None:
        self.values, self.scales = jnp.asarray(values), jnp.asarray(scales)
        shape, given = self.values.shape, self.scales.shape
        if self.values.dtype not in FP8:
            raise TypeError(
                f"{name} must be float8_e4m3fn or float8_e5m2, as from quantize; got"
                f" {self.values.dtype}"
            )
        if len(shape) < 2:
            raise ValueError(f"{name} needs the shape [..., rows, K]; got {shape}")
        if not jnp.issubdtype(self.scales.dtype, jnp.floating):
            raise TypeError(f"{name}_scales must be floats; got {self.scales.dtype}")
        full = (1,) * (len(shape) - len(given)) + given
        sizes = list(map(block_size, shape[-2:], full[-2:]))
        fits = len(full) == len(shape) and all(full[i] in (1, x) for i, x in enumerate(shape[:-2]))
        # A vector could be meant for either axis.
        if not fits or None in sizes or (len(given) == 1 and given != (1,)):
            raise ValueError(
                f"{name}_scales of shape {given} do not fit {name} of shape {shape}. Give a scalar,"
                f" or [..., rows, columns] where each count is 1, that of blocks of {BLOCK}, or a"
                " divisor of its axis"
            )
        self.block = Block(*filter(None, sizes))
        self.scales = self.scales.astype(jnp.float32).reshape(full)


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
        check_callable("epilogue", epilogue)
    if lhs.values.shape[-1] != rhs.values.shape[-1]:
        raise ValueError(
            f"{request.op} contracts the last axis of both operands; got shapes"
            f" {lhs.values.shape} and {rhs.values.shape}"
        )
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"preferred_element_type must be a float type; got {np.dtype(dtype)}")

    # Scales that are the same all along K can wait for the epilogue, which knows no groups.
    late = [x for x in sides if x.scales.shape[-1] == 1 and not sizes]
    factors = [spread(x.scales, x.block, x.values.shape) for x in late]
    factors = [x if side is lhs else x.mT for x, side in zip(factors, late, strict=True)]
    lhs_block, rhs_block = (None if x in late else x.block for x in sides)
    scaling = Scaling(lhs_block, rhs_block, grouped=bool(sizes))
    scales = (_with_batch(x.scales, x.values.shape[:-2]) for x in sides if x not in late)
    a, b, *rest = varying_alike(lhs.values, rhs.values, *sizes, *scales)
    params = {"scaling": scaling, "request": request}
    products = Products(a, [b], params | {"preferred_element_type": np.dtype(jnp.float32)}, rest)
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if epilogue is None and not factors:
        return products.compute(preferred_element_type=dtype)[0]

    def finish(sums: jax.Array) -> Any:
        scaled = functools.reduce(jnp.multiply, factors, sums)
        return scaled if epilogue is None else epilogue(scaled)

    return fuse_tree(products, finish, dtype)
