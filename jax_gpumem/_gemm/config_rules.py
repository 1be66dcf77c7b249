"""Which `GemmConfig`s can be built, and which of those a card or an implementation takes."""

import dataclasses
from collections.abc import Mapping, Sequence

from jax_gpumem._card import HOPPER, Card
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import budget
from jax_gpumem._gemm.config import GemmConfig

Choices = Mapping[str, Sequence[int]]

TILE_HEIGHTS = (8, 16, 32, 64, 128, 256)
TILE_WIDTHS = (8, 16, *range(32, 321, 32))
# Only dense products on Hopper's persistent kernel take these as well.
FINE_WIDTHS = tuple(range(80, 320, 32))
FINE_HEIGHTS = tuple(x for x in range(72, 256, budget.HEIGHT_STEP) if x not in TILE_HEIGHTS)
MAX_CLUSTER_SIZE = 8
MAX_SPLIT_K = 32
MAX_STREAM_K = 128
BLACKWELL_NARROW_SIDES = (16, 32)
_MOST_LISTED = 8

_ANY: Choices = {
    "tile_m": sorted(TILE_HEIGHTS + FINE_HEIGHTS),
    "tile_n": sorted(TILE_WIDTHS + FINE_WIDTHS),
    "cluster_m": (1, 2, 4),
    "cluster_n": (1, 2, 4),
    "cluster_k": range(1, MAX_CLUSTER_SIZE + 1),
    "split_k": range(1, MAX_SPLIT_K + 1),
    "stream_k": range(1, MAX_STREAM_K + 1),
    "k_group_size": (1, 2, 4),
}
_SPLIT: Choices = {"ping_pong": (False,), "stream_k": (1,), "tile_n": TILE_WIDTHS}
_SWAPPED: Choices = {"tile_n": (64, 128, 256)}
_FINE_HEIGHT: Choices = {**_SWAPPED, **dict.fromkeys(("cluster_k", "split_k", "stream_k"), (1,))}
_MMA_SYNC: Choices = {
    "tile_m": TILE_HEIGHTS[1:],
    "tile_n": (64, 128, 256),
    **dict.fromkeys(("cluster_m", "cluster_n", "cluster_k", "stream_k", "k_group_size"), (1,)),
    "ping_pong": (False,),
}
# Every persistent kernel, on any card and in Pallas, takes these values.
_PLAIN: Choices = {
    "tile_m": (64, 128, 256),
    "tile_n": (64, 128, 192, 256),
    **dict.fromkeys(("cluster_k", "split_k", "stream_k"), (1,)),
    "ping_pong": (False,),
}
# The side that the MMA takes as its M is 128, and a CTA shares no loads.
_BLACKWELL_SPLIT: Choices = {
    **dict.fromkeys(("cluster_m", "cluster_n"), (1,)),
    "tile_m": (*BLACKWELL_NARROW_SIDES, budget.TMEM_LANES),
    "tile_n": (*BLACKWELL_NARROW_SIDES, 64, 128, 256),
}
_PALLAS: Choices = {
    **dict.fromkeys(("mma_sync", "direct_store", "eviction_hint"), (False,)),
    "k_group_size": (1,),
    **_PLAIN,
}


def check(config: GemmConfig, card: Card | None = None) -> None:
    """Raises a ValueError that names the field and the rule, unless a kernel can be built."""
    if not isinstance(config, GemmConfig):
        raise TypeError(f"config must be a jax_gpumem.GemmConfig or None; got {config!r}")
    for applies, condition, choices in (
        (True, "", _ANY),
        (config.mma_sync, " with mma_sync", _MMA_SYNC),
        (budget.has_fine_height(config), " with a tile_m that is no power of two", _FINE_HEIGHT),
        (budget.swaps_operands(config), " with a tile_m under 64", _SWAPPED),
        (budget.is_split(config), " with a split K or a tile under 64", _SPLIT),
    ):
        if applies and (name := _first_outside(config, choices)):
            raise ValueError(
                f"config.{name} must be {_listed(choices[name])}{condition}; got"
                f" {getattr(config, name)}"
            )
    if not 1 <= config.band < 2**31:
        raise ValueError(f"config.band must be at least 1 and below 2^31; got {config.band}")
    _check_cluster(config)
    _check_registers(config)
    _check_stages(config, card)


def check_for_card(config: GemmConfig, card: Card) -> None:
    """Raises an `Obstacle` if a valid config does not suit the card's tensor cores."""
    if config.mma_sync or card.compute_capability == HOPPER:
        return
    if not card.has_tmem:
        raise Obstacle(f"{card.arch} needs a config with mma_sync=True")
    if budget.is_split(config):
        _require("Blackwell's split kernel", config, _BLACKWELL_SPLIT)
        if budget.swaps_operands(config):
            _require("on Blackwell, a tile_m under 64", config, {"tile_n": (budget.TMEM_LANES,)})
        return
    _require("Blackwell", config, {**_PLAIN, "tile_m": (budget.TMEM_LANES,)})
    # Each half of an N-major tile must be whole panels of 64.
    if config.cluster_m > 1 and config.tile_n % 128:
        raise Obstacle(f"a pair of CTAs needs tile_n=128 or 256; got {config.tile_n}")


def check_for_pallas(config: GemmConfig) -> None:
    _require("Pallas", config, _PALLAS)


def _require(who: str, config: GemmConfig, choices: Choices) -> None:
    if name := _first_outside(config, choices):
        raise Obstacle(f"{who} needs {name}={_listed(choices[name])}; got {getattr(config, name)}")


def _first_outside(config: GemmConfig, choices: Choices) -> str | None:
    return next((name for name in choices if getattr(config, name) not in choices[name]), None)


def _listed(values: Sequence[int]) -> str:
    if isinstance(values, range):
        return f"from {values[0]} to {values[-1]}"
    *others, last = map(str, values)
    if len(values) > _MOST_LISTED:  # The sides of a tile, which go in even steps from 64.
        others = others[: values.index(budget.WGMMA_ROWS)]
        last = f"a multiple of {values[-1] - values[-2]} from {budget.WGMMA_ROWS} to {last}"
    return f"{', '.join(others)} or {last}" if others else last


def _check_cluster(config: GemmConfig) -> None:
    if budget.cluster_size(config) > MAX_CLUSTER_SIZE:
        raise ValueError(
            "config.cluster_m * config.cluster_n * config.cluster_k must be at most"
            f" {MAX_CLUSTER_SIZE}; got {config.cluster_m} * {config.cluster_n} * {config.cluster_k}"
        )
    for tile, cluster in (("tile_m", "cluster_n"), ("tile_n", "cluster_m")):
        rows = budget.tallest_sibling(config) if tile == "tile_m" else config.tile_n
        sharers = getattr(config, cluster)
        if rows < 8 * sharers:
            raise ValueError(
                f"config.{tile} must be at least 8 * config.{cluster}, because each CTA loads 8"
                f" rows or more of a shared tile; got {rows} and {sharers}"
            )
        if rows % (8 * sharers):
            raise ValueError(
                f"config.{tile} must be a multiple of 8 * config.{cluster}, because each CTA loads"
                f" a multiple of 8 rows of a shared tile; got {rows} and {sharers}"
            )


def _check_registers(config: GemmConfig) -> None:
    needed, room = budget.accumulator_registers(config), budget.most_accumulator_registers(config)
    if needed > room:
        kernel = "the split" if budget.is_split(config) else "the"
        kernel += " stream-K" * (config.stream_k > 1)
        raise ValueError(
            f"config.tile_m x config.tile_n = {config.tile_m} x {config.tile_n} needs {needed}"
            f" accumulator registers per thread{' with ping_pong' * config.ping_pong}, and"
            f" {kernel} kernel has room for {room}"
        )


def _check_stages(config: GemmConfig, card: Card | None) -> None:
    if config.stages is not None and config.stages < 2:
        raise ValueError(f"config.stages must be at least 2; got {config.stages}")
    if (config.stages or 2) > (most := budget.most_stages(config, card)):
        config = dataclasses.replace(config, stages=config.stages or 2)
        groups = f", with k_group_size = {config.k_group_size}" * (config.k_group_size > 1)
        raise ValueError(
            f"config.stages = {config.stages} needs {budget.reserved_shared_bytes(config, card)}"
            f" bytes of shared memory, and an SM has {budget.available_shared_bytes(config, card)};"
            f" at most {most} stages of a {config.tile_m} x {config.tile_n} tile fit{groups}"
        )
