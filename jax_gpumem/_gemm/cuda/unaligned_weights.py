"""The mma.sync kernel, with the operands of ffi/kernels/gemm/unaligned_weights.cuh."""

import dataclasses

from jax_gpumem._card import Card
from jax_gpumem._gemm import budget, config_rules, menu, planner
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.cuda.kernel import Members, Part
from jax_gpumem._gemm.cuda.mma_sync import MmaSyncGemm
from jax_gpumem._gemm.fusion import Fusion

# Each of a stage's 64 rows of weights has 16 bytes to spare.
_SPARE_BYTES = 1024
# Three CTAs with these share an SM. K is split only as far as it gives each SM two.
_WIDTH, _STAGES, _CTAS_PER_SM = 128, 3, 2
# A part of K is worth a pass through the workspace from this many blocks on.
_LEAST_BLOCKS = 4


def suits(problem: Arrangement, fusion: Fusion | None) -> bool:
    """Whether the weights would be copied only to pad them, for a few rows."""
    is_plain = fusion is None or (fusion.expression.products == 1 and not fusion.reductions)
    if problem.is_symbolic or not is_plain:
        return False
    return bool(problem.m.size <= planner.most_rows_without_padding(problem))


def choose_config(problem: Arrangement, card: Card) -> GemmConfig:
    """One row of tiles, so that each weight is read once, with K split to fill the card."""
    height = next(x for x in planner.HEIGHTS_WITHOUT_PADDING if x >= problem.m.size)
    whole = menu.tiling(height, _WIDTH, mma_sync=True, stages=_STAGES)
    room = _CTAS_PER_SM * card.sm_count // budget.blocks(problem, whole)
    parts = min(room, budget.steps(problem, whole) // _LEAST_BLOCKS, config_rules.MAX_SPLIT_K)
    return dataclasses.replace(whole, split_k=max(1, parts))


class UnalignedWeightsGemm(MmaSyncGemm):
    @classmethod
    def instead_of(cls, gemm: MmaSyncGemm) -> MmaSyncGemm:
        """It is `gemm` itself if that has too many stages to make them larger."""
        problem = dataclasses.replace(gemm.problem, b=gemm.problem.b.unpadded())
        own = cls(problem, gemm.config, gemm.card, gemm.fusion)
        return own if own._shared_bytes <= gemm.card.shared_bytes else gemm

    @property
    def name(self) -> str:
        return f"{super().name}_unaligned"

    @property
    def _shared_bytes(self) -> int:
        assert self.config.stages is not None
        return super()._shared_bytes + self.config.stages * _SPARE_BYTES

    def _members(self) -> Members:
        operands = Part("gemm/unaligned_weights.cuh", "UnalignedWeights<Config>")
        return super()._members() | {"Operands": operands}
