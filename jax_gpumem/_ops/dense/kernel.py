"""Plans the CUDA or the Pallas kernel for a dense product."""

import functools

from jax_gpumem._card import Card
from jax_gpumem._core.request import Request
from jax_gpumem._gemm import cuda
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.fusion import Fusion
from jax_gpumem._gemm.product import FusedKernel, PlainKernel
from jax_gpumem._options import Implementation


def plan_kernel(
    implementation: Implementation,
    problem: Arrangement,
    config: GemmConfig | None,
    card: Card,
    interpret: bool = False,
) -> tuple[PlainKernel, Arrangement, GemmConfig]:
    """The kernel, the arrangement that it takes, and its completed config."""
    if implementation == "cuda":
        gemm = cuda.plan(problem, config, card)
        return gemm, gemm.problem, gemm.config
    from jax_gpumem._ops.dense.pallas import gemm as pallas  # Late: Pallas is slow to import.

    config = pallas.plan(problem, config, card, interpret)
    return functools.partial(pallas.gemm, problem, config), problem, config


def plan_fused_kernel(
    implementation: Implementation,
    problem: Arrangement,
    request: Request,
    card: Card,
    fusion: Fusion,
) -> tuple[FusedKernel, GemmConfig]:
    if implementation == "cuda":
        gemm = cuda.plan(problem, request.config, card, fusion)
        return functools.partial(cuda.run_fused, gemm), gemm.config
    from jax_gpumem._ops.dense.pallas import gemm as pallas  # Late: Pallas is slow to import.

    config = pallas.plan(problem, request.config, card, request.interpret, fusion)
    return functools.partial(pallas.fused_gemm, problem, config, fusion), config
