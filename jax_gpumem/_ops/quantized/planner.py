"""Picks the tiles of a product with quantised weights, so that every SM has a like share."""

import dataclasses
import math
from typing import Any

from jax_gpumem._card import MAX_SHARED_BYTES, Card
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm.clusters import clusters_that_fit
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.config_rules import MAX_CLUSTER_SIZE
from jax_gpumem._integers import round_up
from jax_gpumem._ops.quantized.formats import bits_in
from jax_gpumem._ops.quantized.product import BLOCK_K, QuantizedArrangement, Strip

WARPGROUPS = 2
_HEIGHTS = 8, 16, 32, 64, 128
_WIDTHS = 128, 256
# A larger tile's sums would spill.
_LARGEST_TILE = 128 * 128
_MAX_STAGES, _STAGES_FOR_FULL_BANDWIDTH = 8, 3
# A larger tile's sums take too many registers for two CTAs to share an SM.
_LARGEST_PAIRED = 32 * 128
# Past this many rows for each weight, the tensor cores set the time, and expanding costs little.
_MAX_ROWS = 256
# Smaller weights are read in less time than a launch takes.
_MIN_WEIGHTS = 2**20
_KIB = 1024
# Estimates in microseconds, which rank the tilings as an H200 does. A block of K takes one for each
# column and one for each sum, and a wait that another CTA on the SM can fill.
_UNPACK_COLUMN, _MULTIPLY_ELEMENT, _BLOCK_LATENCY = 1.6e-3, 2.5e-5, 0.15
# The loop for few rows unpacks in this share of that time, and may then wait for each byte instead.
_FEW_ROWS_SHARE, _READ_BYTE = 0.75, 2.9e-7
# A CTA ends by adding its cluster's sums, and the next starts with an empty pipeline.
_FINISH_ELEMENT, _FINISH_PART, _RESTART = 1e-4, 0.05, 2.0


def check_gains(rows: int, groups: int, weights: int) -> None:
    """Raises an `Obstacle` unless reading the `weights` is what the product waits for."""
    if rows > _MAX_ROWS * groups:
        raise Obstacle(f"with over {_MAX_ROWS} rows, expanding the weights first costs little")
    if weights < _MIN_WEIGHTS:
        raise Obstacle("there is nothing to gain on weights this small")


def complete(problem: QuantizedArrangement, config: GemmConfig | None, card: Card) -> GemmConfig:
    """Checks `config`, or picks one. Raises an `Obstacle` if the kernel cannot run it."""
    config = config or _choose(problem, card)
    has_clusters = config.cluster_m * config.cluster_n * config.split_k * config.k_group_size > 1
    has_other_kernel = config.ping_pong or config.mma_sync
    is_tile = config.tile_m in _HEIGHTS and config.tile_n in _widths(config.tile_m)
    if has_clusters or has_other_kernel or not is_tile:
        raise Obstacle(
            "the kernel for quantised weights needs a tile_n of 128 and a tile_m up to 128, or 256"
            " and up to 64; and cluster_m=1, with none of cluster_n, split_k, k_group_size,"
            " ping_pong and mma_sync"
        )
    config = dataclasses.replace(config, cluster_k=min(config.cluster_k, _k_blocks(problem)))
    if clusters(problem, config) * config.cluster_k >= 2**31:
        raise Obstacle(f"tiles of {config.tile_m} x {config.tile_n} would need 2^31 CTAs")
    return config


def shortlist(problem: QuantizedArrangement, card: Card) -> list[GemmConfig]:
    """For `autotune`: the planner's choice, and then its height with every width and split."""
    own = complete(problem, None, card)
    others = _tilings(problem, own.tile_m, eviction_hint=own.eviction_hint)
    return [*dict.fromkeys([own, *others])]


def neighbours(problem: QuantizedArrangement, best: GemmConfig) -> list[GemmConfig]:
    heights = (x for x in (best.tile_m // 2, best.tile_m * 2) if x in _HEIGHTS)
    heights = (x for x in heights if best.tile_n in _widths(x))
    return [
        dataclasses.replace(best, eviction_hint=not best.eviction_hint),
        dataclasses.replace(best, stages=2),
        *(dataclasses.replace(best, tile_m=x) for x in heights if x < 2 * problem.m.size),
    ]


def has_few_rows(config: GemmConfig) -> bool:
    """Whether it takes the main loop of mma.sync, which gains nothing on taller tiles."""
    return config.tile_m <= 16


def clusters(problem: QuantizedArrangement, config: GemmConfig) -> int:
    """Enough for any group sizes: each group, and the rows left over, may end in a partial tile."""
    rows, ends = problem.m.size, 1 + (problem.groups or 0)
    down = min(rows, (rows + ends * (config.tile_m - 1)) // config.tile_m)
    return down * math.ceil(problem.n.size / config.tile_n)


def ctas_per_sm(problem: QuantizedArrangement, config: GemmConfig) -> int:
    """A second CTA keeps memory busy while the first starts or adds up its sums."""
    has_room = _stages_within(problem, config, ctas=2) >= _STAGES_FOR_FULL_BANDWIDTH
    return 2 if has_room and config.tile_m * config.tile_n <= _LARGEST_PAIRED else 1


def stages(problem: QuantizedArrangement, config: GemmConfig) -> int:
    most = _stages_within(problem, config, ctas_per_sm(problem, config))
    return min(config.stages or _MAX_STAGES, most)


def shared_bytes(problem: QuantizedArrangement, config: GemmConfig) -> int:
    """The partial sums take the stages' place, and the barriers follow."""
    sums = round_up(config.tile_m * (config.tile_n + 4) * 4, _KIB)
    return max(stages(problem, config) * _stage_bytes(problem, config), sums) + _KIB


def _k_blocks(problem: QuantizedArrangement) -> int:
    return math.ceil(problem.k.size / BLOCK_K)


def _stages_within(problem: QuantizedArrangement, config: GemmConfig, ctas: int) -> int:
    """CUDA takes a kilobyte for each CTA, and so do the barriers."""
    room = (MAX_SHARED_BYTES + _KIB) // ctas - 2 * _KIB
    return room // _stage_bytes(problem, config)


def _stage_bytes(problem: QuantizedArrangement, config: GemmConfig) -> int:
    def of_strip(strip: Strip | None) -> int:
        rows, bits = (strip.rows_in_stage, bits_in(strip.dtype)) if strip else (1, 8)
        return round_up(rows * config.tile_n * bits // 8, 128)

    tiles = BLOCK_K * (2 * config.tile_m + config.tile_n * bits_in(problem.b.dtype) // 8)
    return round_up(tiles + of_strip(problem.scales) + of_strip(problem.zeros), _KIB)


def microseconds(problem: QuantizedArrangement, config: GemmConfig, card: Card) -> float:
    """The part of the kernel's time that its tiles decide: that of the busiest SM."""
    count, parts = clusters(problem, config), config.cluster_k
    ctas = _ctas_of_the_busiest_sm(count, parts, ctas_per_sm(problem, config), card)
    area = config.tile_m * config.tile_n
    unpack = _UNPACK_COLUMN * config.tile_n * (_FEW_ROWS_SHARE if has_few_rows(config) else 1)
    together = min(ctas, ctas_per_sm(problem, config))
    block = unpack + _MULTIPLY_ELEMENT * area + _BLOCK_LATENCY / together
    blocks = math.ceil(_k_blocks(problem) / parts) * block
    finish = _FINISH_ELEMENT * area * (parts > 1) + _FINISH_PART * parts
    read = count * config.tile_n * problem.k.size * bits_in(problem.b.dtype) / 8
    return (
        max(ctas * blocks, read * _READ_BYTE)
        + ctas * finish
        + math.ceil(ctas / together) * _RESTART
    )


def _ctas_of_the_busiest_sm(count: int, parts: int, at_once: int, card: Card) -> int:
    """For `count` clusters of `parts` CTAs. Each wave of them leaves gaps of its own."""
    waves, rest = divmod(count - 1, clusters_that_fit(card, parts, at_once))
    last = next(x for x in range(1, at_once + 1) if clusters_that_fit(card, parts, x) > rest)
    return waves * at_once + last


def _choose(problem: QuantizedArrangement, card: Card) -> GemmConfig:
    rows = problem.m.size
    # Groups differ in size, and one that needs a second tile unpacks its weights twice.
    usual = min(rows, 2 * rows / problem.groups) if problem.groups else rows
    height = next((x for x in _HEIGHTS if x >= usual), _HEIGHTS[-1])
    tilings = _tilings(problem, height, eviction_hint=usual <= height)
    return min(tilings, key=lambda x: microseconds(problem, x, card))


def _tilings(problem: QuantizedArrangement, height: int, **fields: Any) -> list[GemmConfig]:
    return [
        GemmConfig(tile_m=height, tile_n=width, cluster_m=1, cluster_k=parts, **fields)
        for width in _widths(height)
        for parts in range(1, min(MAX_CLUSTER_SIZE, _k_blocks(problem)) + 1)
    ]


def _widths(height: int) -> tuple[int, ...]:
    return tuple(x for x in _WIDTHS if x * height <= _LARGEST_TILE)
