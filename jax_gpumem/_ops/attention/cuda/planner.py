"""Picks each kernel's tiling. The preferences come from sweeps on an H200."""

import dataclasses
import math
from collections.abc import Iterator

from jax_gpumem._card import Card
from jax_gpumem._ops.attention.cuda.expressions import functions_of, operands_of
from jax_gpumem._ops.attention.cuda.tiling import (
    STEP_ALIGNMENT,
    WARPGROUP_ROWS,
    Pass,
    Tiling,
    round_up,
)
from jax_gpumem._ops.attention.problem import Problem
from jax_gpumem._ops.attention.scoring import is_dense

# By the largest head size that each serves: the widest step for which a consumer has registers.
_WIDEST_STEPS = {
    Pass.FORWARD: {128: 128, 192: 96, 256: 80},
    Pass.QUERIES: {128: 128, 192: 80, 256: 48},
    Pass.KEYS_AND_VALUES: {64: 96, 96: 80, 128: 64},
    Pass.KEYS: {192: 80, 256: 48},
    Pass.VALUES: {256: 80},
}
# From this many keys on, a causal mask wastes little of a still wider step.
_LONG = 4096
_MOST_PARTS = 8


def plan_forward(problem: Problem, card: Card) -> Tiling:
    if problem.pages or problem.queries < WARPGROUP_ROWS:
        return _plan_packed(problem, card)
    tiling = _persistent(Pass.FORWARD, problem, card)
    is_plain = problem.scoring.score is None and not problem.operands
    if problem.head_size <= 64 and is_plain and not 192 < problem.keys < _LONG:
        tiling = dataclasses.replace(tiling, columns=_fitted(192, problem.keys))
    # Taking turns pays where a step's products and its softmax take about as long.
    takes_turns = tiling.consumers == 2 and 64 * 128 < problem.head_size * tiling.columns <= 128**2
    is_tight = problem.head_size > 192
    return dataclasses.replace(tiling, ping_pong=takes_turns, is_tight=is_tight)


def plan_backward(problem: Problem, card: Card, with_scores: bool) -> list[Tiling]:
    size = problem.head_size
    # The scores' own gradient takes a third array of registers.
    of_queries = _persistent(Pass.QUERIES, problem, card, narrowing=2 if with_scores else 1)
    if size > 128:
        return [of_queries, *(_persistent(x, problem, card) for x in (Pass.KEYS, Pass.VALUES))]
    of_keys = _persistent(Pass.KEYS_AND_VALUES, problem, card)
    return [
        dataclasses.replace(of_queries, overlaps=True),
        dataclasses.replace(of_keys, overlaps=size <= 64),
    ]


def _persistent(kind: Pass, problem: Problem, card: Card, narrowing: int = 1) -> Tiling:
    rows, streamed = problem.queries, problem.keys
    if kind.keys_are_rows:
        rows, streamed = streamed, rows
    widest = next(x for size, x in _WIDEST_STEPS[kind].items() if problem.head_size <= size)
    consumers = 1 if rows <= WARPGROUP_ROWS else 2

    def options() -> Iterator[Tiling]:
        for staged in _stageable(problem), ():
            # A staged block's rows are a multiple of 32 bytes.
            step = STEP_ALIGNMENT * (2 if staged and not kind.keys_are_rows else 1)
            for columns in range(widest // narrowing // step * step, 0, -step):
                narrowed = Tiling(kind, consumers, _fitted(columns, streamed, step), staged=staged)
                yield dataclasses.replace(narrowed, tile_stages=2)
                yield narrowed

    tiling = next(x for x in options() if x.fits(problem, card))
    is_uneven = problem.scoring.mask is not None or problem.scoring.query_lengths is not None
    return dataclasses.replace(
        tiling, is_dynamic=is_uneven and tiling.tiles(problem) > card.sm_count
    )


def _stageable(problem: Problem) -> tuple[int, ...]:
    """The operands with an element for each query and key, whose rows TMA can address."""
    functions = functions_of(problem.scoring)
    read = operands_of(functions.score) | operands_of(functions.mask)
    return tuple(
        i
        for i, x in enumerate(problem.operands)
        if i in read and is_dense(x.shape) and problem.keys * x.dtype.itemsize % 16 == 0
    )


def _fitted(columns: int, tokens: int, step: int = STEP_ALIGNMENT) -> int:
    """The narrowest step that covers `tokens` in no more steps than `columns` would."""
    return round_up(math.ceil(tokens / math.ceil(tokens / columns)), step)


def _plan_packed(problem: Problem, card: Card) -> Tiling:
    """For few queries. Memory bounds it, so it keeps as many bytes in flight as it can."""
    heads = max(x for x in range(1, WARPGROUP_ROWS + 1) if problem.group % x == 0)
    tokens = min(1 << (problem.queries - 1).bit_length(), WARPGROUP_ROWS // heads)
    size = problem.head_size
    columns = 128 if size <= 64 else 64
    tiling = Tiling(
        Pass.FORWARD, 1, columns, buffers=16, tile_heads=heads, packed_tokens=tokens, box_tokens=32
    )

    tiles, parts = tiling.tiles(problem), 1
    while (
        parts < _MOST_PARTS
        and tiles * parts < card.sm_count
        and 4 * parts * columns <= problem.keys
    ):
        parts *= 2
    if parts > 1:
        tiling = dataclasses.replace(tiling, kind=Pass.DECODE, parts=parts)
    options = [tiling, dataclasses.replace(tiling, columns=32)]
    if size <= 128:
        has_own_sm = tiles * parts <= card.sm_count
        options.insert(
            0,
            dataclasses.replace(tiling, columns=128)
            if has_own_sm
            else dataclasses.replace(tiling, ctas_per_sm=2),
        )
    return next(x for x in options if x.fits(problem, card))
