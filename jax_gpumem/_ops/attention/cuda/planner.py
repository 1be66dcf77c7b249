"""Picks each kernel's tiling, from the head size and the lengths."""

import dataclasses
import math

from jax_gpumem._card import Card
from jax_gpumem._ops.attention.cuda.tiling import (
    STEP_ALIGNMENT,
    WARPGROUP_ROWS,
    Pass,
    Tiling,
    round_up,
)
from jax_gpumem._ops.attention.problem import Problem


def plan_forward(problem: Problem, card: Card) -> Tiling:
    if problem.pages or problem.queries < WARPGROUP_ROWS:
        return _plan_decode(problem, card)
    size = problem.head_size
    columns = 128 if size <= 128 else 96 if size <= 192 else 80
    return _persistent(
        Pass.FORWARD, problem, card, columns, tile_stages=2 if size <= 128 else 1, ping_pong=True
    )


def plan_backward(problem: Problem, card: Card, with_scores: bool) -> list[Tiling]:
    size = problem.head_size
    if size <= 128:
        stages = 2 if size <= 64 else 1
        return [
            _persistent(Pass.QUERIES, problem, card, 64 if with_scores else 128, stages),
            _persistent(Pass.KEYS_AND_VALUES, problem, card, 96 if size <= 64 else 64, stages),
        ]
    columns = 64 if size <= 192 else 48
    return [
        _persistent(Pass.QUERIES, problem, card, 32 if with_scores else columns),
        _persistent(Pass.KEYS, problem, card, columns),
        _persistent(Pass.VALUES, problem, card, 80),
    ]


def _persistent(
    kind: Pass,
    problem: Problem,
    card: Card,
    columns: int,
    tile_stages: int = 1,
    ping_pong: bool = False,
) -> Tiling:
    rows, streamed = problem.queries, problem.keys
    if kind.keys_are_rows:
        rows, streamed = streamed, rows
    consumers = 1 if rows <= WARPGROUP_ROWS else 2
    return Tiling(
        kind,
        consumers,
        _fitted(columns, streamed),
        tile_stages=tile_stages,
        ping_pong=ping_pong and consumers == 2,
        is_tight=kind is Pass.FORWARD and problem.head_size > 192,
        is_dynamic=True,
    )


def _fitted(columns: int, tokens: int) -> int:
    """The narrowest step that covers `tokens` in no more steps than `columns` would."""
    return round_up(math.ceil(tokens / math.ceil(tokens / columns)), STEP_ALIGNMENT)


def _plan_decode(problem: Problem, card: Card) -> Tiling:
    heads = max(x for x in range(1, WARPGROUP_ROWS + 1) if problem.group % x == 0)
    tokens = min(1 << (problem.queries - 1).bit_length(), WARPGROUP_ROWS // heads)
    tiles = problem.batch * problem.heads // heads * math.ceil(problem.queries / tokens)
    columns = 64
    parts = 1
    while parts < 8 and tiles * parts < card.sm_count and problem.keys >= 4 * parts * columns:
        parts *= 2
    packed = Tiling(
        Pass.DECODE, 1, columns, buffers=16, tile_heads=heads, packed_tokens=tokens, parts=parts
    )
    options = [dataclasses.replace(packed, ctas_per_sm=2)] * (problem.head_size <= 128)
    options += [packed, dataclasses.replace(packed, columns=32)]
    return next(x for x in options if min(x.stages(problem, card)) >= 2)
