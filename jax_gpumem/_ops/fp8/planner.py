"""Plans an fp8 product, whose operands are both K-major."""

import math
from typing import NamedTuple

import numpy as np

from jax_gpumem._card import Card
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import budget, config_rules, cost, menu, planner
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._ops.ragged import planner as ragged_planner
from jax_gpumem._ops.ragged.planner import RaggedArrangement

# The most registers per thread for a tile's sums and those of one block of K, together.
_MAX_ACCUMULATORS = 192
_WIDEST_PART = 192
_CANDIDATES = tuple(
    menu.tiling(*x)
    for x in (
        *((128, 256, 1, 2), (128, 256), (128, 192), (128, 128)),
        *((128, 64), (64, 128), (64, 64)),
    )
)


class Scales(NamedTuple):
    """The scales of one operand, which the kernel applies after each block of K."""

    shape: tuple[int, int, int]
    """Matrices, rows and blocks of K. An axis of size 1 serves them all."""
    rows_each: int
    """How many rows share a scale. It is a power of two, unless one scale serves them all."""
    rows_last: bool = False
    """Whether the last two axes are stored the other way round."""


def scale_bytes(config: GemmConfig, steps: tuple[int, int]) -> int:
    """The shared memory for scales, beyond the kilobyte that they share with the barriers."""
    assert config.stages is not None
    tiles = zip((config.tile_m, config.tile_n), steps, strict=True)
    stage = sum(math.ceil(extent / step / 2) * 8 if step else 8 for extent, step in tiles)
    # A stage also has three barriers, and a word that says whether a scale is extreme.
    return (config.stages * (stage + 28) + 36) // 1024 * 1024


def complete(
    problem: Arrangement, config: GemmConfig | None, card: Card, has_scales: bool
) -> GemmConfig:
    """Checks `config`, or picks one. Raises an `Obstacle` if no kernel can run it."""
    if card.has_tmem:
        config = config or planner.choose_config(problem, card)
    config = config or _cheapest(problem, card, has_scales)
    if not budget.is_persistent(config) or config.k_group_size > 1 or config.ping_pong:
        raise Obstacle(
            "the fp8 kernel needs tiles of 64 or more, with none of mma_sync, ping_pong,"
            " k_group_size and a split K"
        )
    if budget.has_fine_height(config):
        raise Obstacle(f"the fp8 kernel needs a tile_m of 64, 128 or 256; got {config.tile_m}")
    config_rules.check_for_card(config, card)
    part = config.tile_n // (2 if config.tile_n <= _WIDEST_PART else 4)
    too_large = budget.accumulator_registers(config) + part > _MAX_ACCUMULATORS
    if not card.has_tmem and (too_large or config.tile_n % budget.PANEL):
        raise Obstacle(
            "the fp8 kernel needs a tile_n that is a multiple of 64, in a tile of at most 128 x 256"
            f" or 256 x 128; got {config.tile_m} x {config.tile_n}"
        )
    return config


def _cheapest(problem: Arrangement, card: Card, has_scales: bool) -> GemmConfig:
    """A step moves and multiplies as many bytes as one of 16-bit operands, in the same time."""
    # On an H100, a cluster was slower once its stages also had to wait for scales.
    table = cost.Table([x for x in _CANDIDATES if x.cluster_n == 1 or not has_scales])
    if isinstance(problem, RaggedArrangement):
        times = ragged_planner.microseconds(problem, table, card)
    else:
        times = cost.predicted(problem, table, card)
    return table.configs[np.argmin(times)]
