"""The source and the launch of each GEMM in ffi/kernels/."""

import dataclasses

from jax_gpumem._card import Card
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import budget, config_rules, fused_planner, planner
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.cuda import fine_height, unaligned_weights
from jax_gpumem._gemm.cuda.kernel import Gemm
from jax_gpumem._gemm.cuda.mma_sync import MmaSyncGemm
from jax_gpumem._gemm.cuda.stream_k import HopperStreamKGemm
from jax_gpumem._gemm.cuda.with_tma import (
    BlackwellGemm,
    BlackwellSplitGemm,
    HopperDenseGemm,
    HopperSplitGemm,
)
from jax_gpumem._gemm.fusion import Fusion, as_one_product

_MAX_GRID = 2**31 - 1


def plan(
    problem: Arrangement, config: GemmConfig | None, card: Card, fusion: Fusion | None = None
) -> Gemm:
    """Completes `config`, or picks one. Raises an `Obstacle` if the card cannot run it."""
    reads_in_place = unaligned_weights.suits(problem, fusion)
    if config is None and reads_in_place and not card.has_tmem:
        config = unaligned_weights.choose_config(problem, card)
    if config is None and fusion is not None:
        config = fused_planner.choose_config(problem, fusion, card)
    config = config or planner.choose_config(problem, card, plain=True)
    config_rules.check_for_card(config, card)
    config = fine_height.adapted(config, problem, fusion)
    if problem.is_symbolic:
        # A kernel that is not persistent needs the sizes for its grid and its strides.
        if not budget.is_persistent(config):
            raise Obstacle(
                "the shapes are symbolic, which rules out mma_sync, a split K and tiles under 64"
            )
        if config.stream_k > 1:
            raise Obstacle("the shapes are symbolic, which rules out stream_k")
    else:
        config = budget.with_k_parts_cut(config, problem)
    products, tma_operands = 1, 0
    if fusion is not None:
        products = fusion.expression.products
        config, tma_operands = fused_planner.fitted(problem, fusion, config, card)
    config = budget.with_stages(config, card)
    ctas = budget.blocks(as_one_product(problem, products), config) * budget.cluster_size(config)
    one_cluster_per_block = not problem.is_symbolic and ctas <= _MAX_GRID

    if not budget.is_persistent(config):
        if not one_cluster_per_block:
            raise Obstacle(f"tiles of {config.tile_m} x {config.tile_n} would need 2^31 CTAs")
        fields = problem.with_result_unpadded(), config, card, fusion
        if not config.mma_sync:
            return (BlackwellSplitGemm if card.has_tmem else HopperSplitGemm)(*fields)
        gemm = MmaSyncGemm(*fields)
        return unaligned_weights.UnalignedWeightsGemm.instead_of(gemm) if reads_in_place else gemm
    if (card.has_tmem or config.direct_store) and not problem.is_symbolic:
        problem = problem.with_result_unpadded()
    if budget.has_fine_height(config):
        return fine_height.HopperFineHeightGemm(problem, config, card)
    if not card.has_tmem:
        persistent = HopperStreamKGemm if config.stream_k > 1 else HopperDenseGemm
        return persistent(problem, config, card, fusion, tma_operands)
    if not one_cluster_per_block:  # Cluster launch control needs one for each block.
        config = dataclasses.replace(config, static_schedule=True)
    return BlackwellGemm(problem, config, card, fusion, tma_operands)
