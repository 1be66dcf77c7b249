"""Which products the kernels can compute with XLA's semantics, and on which cards."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gpumem._card import AMPERE, Card
from jax_gpumem._core.contraction import Size, nominal
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import budget
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig

DTYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))
# TMA coordinates and the tile counter are 32-bit signed integers.
SIZE_LIMIT = 2**31
_SMALLEST_BLOCK = GemmConfig(tile_m=64, tile_n=64, cluster_m=1)
_ALGORITHMS = {
    lax.DotAlgorithmPreset.BF16_BF16_F32: np.dtype(jnp.bfloat16),
    lax.DotAlgorithmPreset.F16_F16_F32: np.dtype(jnp.float16),
    lax.DotAlgorithmPreset.TF32_TF32_F32: np.dtype(jnp.float32),
}


def check_card_for_cuda_gemm(card: Card) -> None:
    if card.compute_capability < AMPERE:
        raise Obstacle(f"the card is {card.arch}, and the kernel needs sm_80 or later")


def operand_dtype(lhs: np.dtype, rhs: np.dtype, result: np.dtype, precision: Any) -> np.dtype:
    """The dtype in which XLA would hand both operands to the tensor cores."""
    if result not in DTYPES:
        raise Obstacle(f"the result is {result}, not bfloat16, float16 or float32")
    if precision in _ALGORITHMS:
        return _ALGORITHMS[precision]
    if precision == lax.DotAlgorithmPreset.DEFAULT:
        precision = ()
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        names = ", ".join(algorithm.name for algorithm in _ALGORITHMS)
        raise Obstacle(f"precision is the algorithm {precision}, not one of {names}")

    dtype = lhs if lhs == rhs else result
    if dtype not in DTYPES:
        raise Obstacle(f"the operands are {dtype}, not bfloat16, float16 or float32")
    if dtype == jnp.float32 and lax.Precision.HIGHEST in precision:
        raise Obstacle("precision is HIGHEST, and the kernel multiplies float32 as TF32")
    if dtype == jnp.float32 and os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        raise Obstacle("NVIDIA_TF32_OVERRIDE is 0, and the kernel multiplies float32 as TF32")
    return dtype


def check_not_too_long(operands: Mapping[str, tuple[Size, ...]]) -> None:
    for name, shape in operands.items():
        for axis, size in enumerate(shape):
            if nominal(size) >= SIZE_LIMIT:
                raise Obstacle(f"axis {axis} of {name} has size {size}, which is not below 2^31")


def check_no_symbolic_zero(operands: Mapping[str, tuple[Size, ...]]) -> None:
    """An empty product needs no kernel, but that has to be known before the launch."""
    for name, shape in operands.items():
        for axis, size in enumerate(shape):
            if not isinstance(size, int) and jax.core.max_dim(size, 1) != size:
                raise Obstacle(
                    f"axis {axis} of {name} has the symbolic size {size}, which may be 0"
                )


def check_merged_sizes(problem: Arrangement) -> None:
    """Checks the 32-bit limits. Symbolic sizes pass here, and the launcher checks them."""
    for stack in (problem.a, problem.b, problem.c):
        if max(map(nominal, stack.shape)) >= SIZE_LIMIT:
            raise Obstacle(
                f"merging axes and padding rows gives an array of shape {stack.shape}, and every"
                " dimension must be below 2^31"
            )
    if not problem.is_symbolic and budget.blocks(problem, _SMALLEST_BLOCK) >= SIZE_LIMIT:
        raise Obstacle(f"a result of shape {problem.c.unpadded_shape} has 2^31 tiles or more")
