"""Plans one launch that multiplies a few rows by several weights, and so waits only for memory."""

import functools

import numpy as np

from jax_gpumem._card import Card
from jax_gpumem._gemm import budget, cost, menu
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig

# The stages of each tile, with which at least two CTAs share an SM. One keeps memory busy while the
# other starts or adds up its sums, and no CTA is left to make a second wave alone.
_STAGES = {(16, 64): 7, (16, 128): 6, (32, 64): 7, (32, 128): 5, (64, 64): 6, (64, 128): 4}
_LAYERS = 1, 2, 3, 4, 6, 8
MAX_ROWS = max(height for height, _ in _STAGES)


def choose_config(wide: Arrangement, card: Card, min_width: int = 0) -> GemmConfig:
    """A split kernel with no workspace. `wide` has the weights side by side."""
    table = _table(wide.m.size, min_width)
    return table.configs[np.argmin(cost.predicted(wide, table, card))]


def candidates(rows: int, min_width: int = 0) -> list[GemmConfig]:
    """Those with the lowest tile that holds the rows."""
    height = min(x for x, _ in _STAGES if x >= min(rows, MAX_ROWS))
    configs = (
        menu.tiling(m, n, stages=stages, cluster_k=layers)
        for (m, n), stages in _STAGES.items()
        for layers in _LAYERS
        if m == height and n >= min_width
    )
    return [*filter(budget.is_split, configs)]


@functools.cache
def _table(rows: int, min_width: int) -> cost.Table:
    return cost.Table(candidates(rows, min_width))
