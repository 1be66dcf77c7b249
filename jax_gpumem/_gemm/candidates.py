"""The configs that are worth timing for a product. There are too many to time them all."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from jax_gpumem._card import Card
from jax_gpumem._errors import Obstacle, UnsupportedError
from jax_gpumem._gemm import budget, config_rules, cost, menu
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._integers import round_up

# Completes a valid config as an implementation would, or raises an `Obstacle`.
Complete = Callable[[GemmConfig | None], GemmConfig]
# Predicts the time of each config in a table.
Price = Callable[[cost.Table], np.ndarray]

_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2))
_SPLITS = (1, 2, 3, 4, 6, 8, 16, 32)
# How many configs of each kind are timed. The cost model compares kinds only roughly, so a config
# is dropped only if it is predicted to take over `_MAX_SLOWDOWN` times as long as the best.
_PERSISTENT, _PING_PONG, _SPLIT, _MMA_SYNC_ALONE, _MMA_SYNC_BESIDE_OTHERS = 7, 3, 10, 12, 2
_STREAM_K_IN_EACH_SCHEDULE, _FINE_WIDTHS, _FINE_HEIGHTS = 3, 2, 4
_MAX_SLOWDOWN = 2
# Stream-K cannot repay adding its parts unless the last wave idles for this share of the time.
_MIN_IDLE_SHARE = 0.04


def shortlist(
    problem: Arrangement, card: Card, complete: Complete, price: Price | None = None
) -> list[GemmConfig]:
    """The planner's choice, then the cheapest few of each kind."""
    price = price or functools.partial(cost.predicted, problem, card=card)

    def worth_splitting(config: GemmConfig, parts: int) -> bool:
        ctas = budget.blocks(problem, config) * budget.cluster_size(config)
        return parts == 1 or ctas * parts <= 2 * card.sm_count

    direct = problem.c.padded and not card.has_tmem
    persistent = [dataclasses.replace(x, direct_store=direct) for x in _tilings()]
    split = (
        dataclasses.replace(x, cluster_k=cluster_k, split_k=split_k)
        for x in _tilings()
        for cluster_k in range(1, config_rules.MAX_CLUSTER_SIZE // budget.cluster_size(x) + 1)
        for split_k in _SPLITS
        if worth_splitting(x, cluster_k * split_k)
    )
    mma_sync = (
        dataclasses.replace(x, mma_sync=True, split_k=split_k)
        for x, split_k in itertools.product(_tilings(), _SPLITS)
        if worth_splitting(x, split_k)
    )
    fine = (
        dataclasses.replace(x, direct_store=direct, ping_pong=ping_pong)
        for x in _tilings(config_rules.FINE_WIDTHS)
        for ping_pong in (False, True)
    )
    kinds = (
        (_PERSISTENT, (x for x in persistent if not budget.is_split(x))),
        (_PING_PONG, (dataclasses.replace(x, ping_pong=True) for x in persistent)),
        (_STREAM_K_IN_EACH_SCHEDULE, _with_stream_k(menu.COOPERATIVE, problem, card)),
        (_STREAM_K_IN_EACH_SCHEDULE, _with_stream_k(menu.PING_PONG, problem, card)),
        (_FINE_WIDTHS, fine),
        (_FINE_HEIGHTS, menu.FINE_HEIGHTS * cost.Workload.of(problem).takes_fine_heights),
        (_SPLIT, filter(budget.is_split, split)),
        (_MMA_SYNC_BESIDE_OTHERS if card.has_tma_gemm else _MMA_SYNC_ALONE, mma_sync),
    )

    def priced(configs: list[GemmConfig]) -> list[tuple[float, GemmConfig]]:
        if not configs:
            return []
        times = price(cost.Table(configs, card))
        return sorted(zip(times, configs, strict=True), key=lambda x: x[0])

    cheapest = [x for count, xs in kinds for x in priced(_completed(xs, card, complete))[:count]]
    limit = _MAX_SLOWDOWN * min((time for time, _ in cheapest), default=0)
    return list(dict.fromkeys([complete(None), *(x for time, x in cheapest if time <= limit)]))


def neighbours(
    config: GemmConfig, problem: Arrangement, card: Card, complete: Complete
) -> list[GemmConfig]:
    """The configs that differ from a completed one in one thing that the cost model ignores."""
    assert config.stages is not None
    changes: list[dict[str, int | None]] = [
        {"eviction_hint": not config.eviction_hint},
        {"stages": config.stages // 2},
        {"stages": min(config.stages * 2, budget.most_stages(config, card))},
        {"k_group_size": 2, "stages": None},
    ]
    if budget.blocks(problem, config) * budget.cluster_size(config) > card.sm_count:
        changes += [{"band": config.band * 2}, {"band": config.band // 2}]
    if config.stream_k > 1:
        changes += [{"stream_k": config.stream_k * 2}, {"stream_k": config.stream_k // 2}]
    if card.has_tmem:
        changes.append({"static_schedule": not config.static_schedule})
    elif problem.c.padded and budget.is_persistent(config):
        changes.append({"direct_store": not config.direct_store})
    changed = (dataclasses.replace(config, **change) for change in changes)  # type: ignore[arg-type]
    return [x for x in _completed(changed, card, complete) if x != config]


def _with_stream_k(
    configs: Sequence[GemmConfig], problem: Arrangement, card: Card
) -> Iterator[GemmConfig]:
    """Those that would leave SMs idle, each with the cuts of K that give different schedules."""
    for config, wave in zip(configs, map(int, cost.Table(configs).wave(card)), strict=True):
        blocks = budget.blocks(problem, config)
        if -blocks % wave < _MIN_IDLE_SHARE * round_up(blocks, wave):
            continue
        # So many parts each have a cluster to themselves. With one more, none is left idle.
        even = wave // (blocks % wave)
        for parts in sorted({2, 4, 8, even, even + 1} - {1}):
            if parts <= min(even + 1, config_rules.MAX_STREAM_K):
                yield dataclasses.replace(config, stream_k=parts, direct_store=problem.c.padded)


def _tilings(widths: Sequence[int] = config_rules.TILE_WIDTHS) -> Iterator[GemmConfig]:
    sizes = itertools.product(config_rules.TILE_HEIGHTS, widths, _CLUSTERS)
    return (menu.tiling(m, n, *cluster) for m, n, cluster in sizes)


def _completed(configs: Iterable[GemmConfig], card: Card, complete: Complete) -> list[GemmConfig]:
    completed: dict[GemmConfig, None] = {}
    for config in configs:
        try:
            config_rules.check(config, card)
            completed[complete(config)] = None
        except (ValueError, Obstacle, UnsupportedError):
            continue
    return list(completed)
