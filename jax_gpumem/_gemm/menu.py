"""The configs that the planner chooses from, each list in the order that settles ties."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from jax_gpumem._card import Card
from jax_gpumem._gemm import budget, config_rules
from jax_gpumem._gemm.config import GemmConfig

# A band this tall makes one wave of the largest tiles cover a square.
_BAND_ROWS = 2048
# With fewer stages, a warp waits for loads that it has only just started.
_MIN_MMA_SYNC_STAGES = 3


def tiling(
    tile_m: int, tile_n: int, cluster_m: int = 1, cluster_n: int = 1, **fields: Any
) -> GemmConfig:
    config = GemmConfig(
        tile_m=tile_m, tile_n=tile_n, cluster_m=cluster_m, cluster_n=cluster_n, **fields
    )
    side = tile_n * cluster_n if budget.has_fine_height(config) else tile_m * cluster_m
    return dataclasses.replace(config, band=_BAND_ROWS // side)


# Hopper's configs are those that won most often, in timings of random shapes.
COOPERATIVE = tuple(
    tiling(*x)
    for x in (
        *((128, 256, 2), (128, 256), (256, 128, 1, 2)),
        *((128, 224, 2), (128, 288, 2), (128, 320, 2), (256, 192, 1, 2)),
    )
)
PING_PONG = tuple(
    tiling(*x, ping_pong=True)
    for x in (
        *((128, 192, 2), (128, 192), (128, 160), (128, 128, 2), (128, 128, 1, 2), (128, 128)),
        *((128, 64), (64, 256), (64, 192), (64, 128), (64, 64)),
    )
)
# This config suits a result that is far larger than the operands and the L2 cache.
_WRITE_BOUND = dataclasses.replace(COOPERATIVE[0], eviction_hint=True)


def _split() -> Iterator[GemmConfig]:
    # Tiles, with their stages. Several CTAs of the smallest fit on an SM.
    small = (16, 64, 7), (16, 128, 6), (32, 64, 7), (32, 128, 5), (64, 32, 12), (128, 16, 8)
    large = (64, 64, 7), (128, 64, 8), (128, 128, 6), (128, 192, 4), (128, 256, 4), (64, 256, 5)
    for (m, n, stages), cluster_k in itertools.product(small + large, (1, 2, 3, 4, 6, 8)):
        if cluster_k > 1 or (m, n, stages) in small:
            yield tiling(m, n, stages=stages, cluster_k=cluster_k)
    for m, n, stages in (64, 128, 8), (128, 64, 8), (128, 128, 6):
        for parts in 4, 5, 7, 10, 13, 16, 22, 32:
            yield tiling(m, n, stages=stages, split_k=parts)
    yield tiling(32, 64, stages=7, cluster_k=4, split_k=7)


# The widths between those above, for results that they would leave with a partly idle wave.
_FINE_WIDTHS = (
    *(tiling(128, n, 2) for n in (208, 240)),
    *(tiling(128, *x, ping_pong=True) for x in ((96,), (112,), (144, 2), (160, 1, 2), (176, 1, 2))),
    *(tiling(64, n, ping_pong=True) for n in (144, 160)),
)
# The same for the rows, whose number is the one that no model rounds.
FINE_HEIGHTS = tuple(
    tiling(height, width, 1, cluster_n, ping_pong=ping_pong)
    for width, cluster_n, ping_pong, heights in (
        (128, 1, True, range(193)),
        (128, 2, True, range(129, 193)),
        (128, 1, False, range(193, 256)),
    )
    for height in config_rules.FINE_HEIGHTS
    if height in heights
)
# None is so large that its sums would spill, or that its workspace would exceed a split's.
_STREAM_K = tuple(
    dataclasses.replace(config, stream_k=parts)
    for config in (
        *(tiling(*x, ping_pong=True) for x in ((128, 128, 1, 2), (128, 128, 2), (64, 192))),
        tiling(128, 192, 2),
    )
    for parts in (2, 3, 4, 5, 6, 8, 11)
)
# Only a dense product with no epilogue is offered these.
ONLY_PLAIN = (*_FINE_WIDTHS, *_STREAM_K, *FINE_HEIGHTS)
# Configs that share a cubin are neighbours.
FOR_HOPPER = (*COOPERATIVE, *PING_PONG, _WRITE_BOUND, *_split(), *ONLY_PLAIN)
FOR_PALLAS = tuple(
    tiling(*tile, *cluster)
    for tile, cluster in itertools.product(
        ((128, 256), (256, 128), (128, 192), (128, 128), (64, 256), (64, 128), (64, 64)),
        ((2, 1), (1, 2), (1, 1)),
    )
)
FOR_MMA_SYNC = tuple(
    tiling(*tile, mma_sync=True)
    for tile in ((128, 256), (128, 128), (64, 128), (64, 64), (16, 128))
)


def for_mma_sync(card: Card) -> list[GemmConfig]:
    """Those for which the card has shared memory enough."""
    return [x for x in FOR_MMA_SYNC if budget.most_stages(x, card) >= _MIN_MMA_SYNC_STAGES]


def compiled_part(config: GemmConfig) -> GemmConfig:
    """A key that is equal for configs that share a cubin, where K is split at run time."""
    if budget.has_fine_height(config):
        height = budget.tallest_sibling(config) - budget.HEIGHT_STEP  # It is never a power of two.
        return dataclasses.replace(config, tile_m=height)
    return dataclasses.replace(
        config, cluster_k=1, split_k=min(config.split_k, 2), stream_k=min(config.stream_k, 2)
    )
