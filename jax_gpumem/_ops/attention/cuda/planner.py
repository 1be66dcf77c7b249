"""Picks each kernel's tiling. The preferences come from sweeps on an H200."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from jax_gpumem._card import Card
from jax_gpumem._gemm.budget import WGMMA_ROWS
from jax_gpumem._integers import round_up
from jax_gpumem._ops.attention.cuda.config import AttentionConfig
from jax_gpumem._ops.attention.cuda.expressions import functions_of, operands_of
from jax_gpumem._ops.attention.cuda.tiling import STEP_ALIGNMENT, Pass, Tiling
from jax_gpumem._ops.attention.problem import Problem
from jax_gpumem._ops.attention.scoring import is_dense

# By the largest head size that each serves: the widest step for which a consumer has registers,
# and the same where a score or a mask has operands, or a score has a function.
_WIDEST_STEPS = {
    Pass.FORWARD: {128: (128, 128), 192: (96, 96), 256: (80, 64)},
    Pass.QUERIES: {64: (128, 128), 128: (128, 96), 192: (80, 64), 256: (48, 48)},
    Pass.KEYS_AND_VALUES: {64: (128, 96), 96: (80, 64), 128: (64, 64)},
    Pass.KEYS: {192: (80, 64), 256: (48, 48)},
    Pass.VALUES: {256: (80, 80)},
}
# Small heads have registers for a still wider forward step. That pays where it covers all the keys,
# or where there are so many that a causal mask wastes little of it.
_WIDER_STEP, _MANY_KEYS = 208, 4096
# By the largest head size, as above: the most keys that the kernel for dQ takes in a single step.
_KEYS_IN_ONE_STEP = {64: _WIDER_STEP, 128: 128}
_FEW_KEYS = 1536
_MOST_PARTS = 8
# From here on, an even load on the SMs is worth more than hiding the start of each tile.
_LONG_CACHE = 2048
_UNTUNED = AttentionConfig()


def plan_forward(problem: Problem, card: Card, config: AttentionConfig = _UNTUNED) -> Tiling:
    if problem.pages or problem.queries < WGMMA_ROWS:
        return _plan_packed(problem, card, config.parts)
    widest = _widest_step(Pass.FORWARD, problem, config)
    if problem.head_size <= 64 and _is_plain(problem) and config.step is None:
        if problem.keys <= _WIDER_STEP:
            widest = _WIDER_STEP
        elif problem.keys >= _MANY_KEYS:
            widest = 192
        elif problem.scoring.mask and problem.keys <= _FEW_KEYS:
            # Small tiles waste less along a short diagonal, and three CTAs hide each other's ends.
            small = Tiling(Pass.FORWARD, consumers=1, columns=64, ctas_per_sm=3)
            return dataclasses.replace(small, is_dynamic=small.tiles(problem) > 3 * card.sm_count)
    return _persistent(Pass.FORWARD, problem, card, widest, is_tight=problem.head_size > 192)


def plan_backward(
    problem: Problem, card: Card, with_scores: bool, config: AttentionConfig = _UNTUNED
) -> list[Tiling]:
    is_large = problem.head_size > 128
    # The scores' own gradient keeps a third array in registers.
    widest = _widest_step(Pass.QUERIES, problem, config) * (2 if with_scores else 3) // 3
    if needs_result(problem):
        tilings = [_persistent(Pass.QUERIES, problem, card, widest, overlaps=not is_large)]
    else:
        fields = {"has_all_keys": True, "is_tight": problem.keys > 128}
        tilings = [_persistent(Pass.QUERIES, problem, card, _WIDER_STEP, **fields)]
        assert tilings[0].columns >= problem.keys
    for kind in (Pass.KEYS, Pass.VALUES) if is_large else (Pass.KEYS_AND_VALUES,):
        widest = _widest_step(kind, problem, config)
        tilings.append(_persistent(kind, problem, card, widest, is_tight=not is_large))
    return tilings


def needs_result(problem: Problem) -> bool:
    """Whether the backward pass reads the result and its remainder.

    The forward pass asks too, so this must not depend on a config.
    """
    most = next((x for size, x in _KEYS_IN_ONE_STEP.items() if problem.head_size <= size), 0)
    return problem.keys > most or not _is_plain(problem)


def cudnn_is_faster(problem: Problem) -> bool:
    """In the forward pass. With no blocks to skip, it is about 2% ahead on long sequences.

    That would not repay copying the slices of one array for it.
    """
    is_unmasked = problem.scoring.mask is None and not problem.operands
    is_long = min(problem.queries, problem.keys) >= 2048
    return is_unmasked and is_long and problem.head_size <= 128 and problem.joint is None


def _is_plain(problem: Problem) -> bool:
    scoring = problem.scoring
    return scoring.score is None and all(x.shape[2:] == (1, 1) for x in problem.operands)


def _widest_step(kind: Pass, problem: Problem, config: AttentionConfig) -> int:
    plain, other = next(x for size, x in _WIDEST_STEPS[kind].items() if problem.head_size <= size)
    widest = plain if _is_plain(problem) else other
    return min(widest, config.step or widest)


def _persistent(kind: Pass, problem: Problem, card: Card, widest: int, **fields: Any) -> Tiling:
    """Narrows the step, and then gives up staging, until shared memory has room."""
    rows, streamed = problem.queries, problem.keys
    if kind.keys_are_rows:
        rows, streamed = streamed, rows
    consumers = 1 if rows <= WGMMA_ROWS else 2

    def options() -> Iterator[Tiling]:
        for staged in _stageable(problem), ():
            # A staged block's rows are a multiple of 32 bytes.
            step = STEP_ALIGNMENT * (2 if staged and not kind.keys_are_rows else 1)
            for most in range(widest // step * step, 0, -step):
                columns = _fitted(most, streamed, step)
                for tile_stages in 2, 1:
                    yield Tiling(kind, consumers, columns, tile_stages, staged=staged, **fields)

    tiling = next(x for x in options() if x.fits(problem, card))
    is_uneven = problem.scoring.mask is not None or problem.scoring.query_lengths is not None
    is_dynamic = is_uneven and tiling.tiles(problem) > card.sm_count
    return dataclasses.replace(tiling, is_dynamic=is_dynamic)


def _stageable(problem: Problem) -> tuple[int, ...]:
    """The operands with an element for each query and key, whose rows TMA can address."""
    functions = functions_of(problem.scoring)
    read = operands_of(functions.score) | operands_of(functions.mask)
    return tuple(
        i
        for i, x in enumerate(problem.operands)
        if i in read and is_dense(x.shape) and problem.keys * x.dtype.itemsize % 16 == 0
    )


def _fitted(columns: int, tokens: int, step: int) -> int:
    """The narrowest step that covers `tokens` in no more steps than `columns` would."""
    return round_up(math.ceil(tokens / math.ceil(tokens / columns)), step)


def _plan_packed(problem: Problem, card: Card, most_parts: int | None) -> Tiling:
    """For few queries. Memory bounds it, so it keeps as many bytes in flight as it can."""
    heads = max(x for x in range(1, WGMMA_ROWS + 1) if problem.group % x == 0)
    tokens = min(1 << (problem.queries - 1).bit_length(), WGMMA_ROWS // heads)
    is_small = problem.head_size <= 64
    # Smaller boxes than these cost more to issue than they save.
    columns, box_tokens = (128, 32) if is_small else (64, 64)
    is_short = problem.keys <= columns
    if is_short:
        columns = box_tokens = round_up(problem.keys, STEP_ALIGNMENT)
    tiling = Tiling(
        Pass.FORWARD,
        1,
        columns,
        buffers=6 if is_short else 16,
        tile_heads=heads,
        packed_tokens=tokens,
        box_tokens=box_tokens,
        is_persistent=problem.keys < _LONG_CACHE,
    )

    tiles, parts = tiling.tiles(problem), 1
    # A part gets at least two steps, and an SM of its own unless a tuning says otherwise.
    room = most_parts if most_parts and tiles <= card.sm_count else card.sm_count / tiles
    while 2 * parts <= min(_MOST_PARTS, room, problem.keys / (2 * columns)):
        parts *= 2
    if parts > 1:
        tiling = dataclasses.replace(tiling, kind=Pass.DECODE, parts=parts, is_persistent=False)
    changes: list[dict[str, Any]] = [{}, {"columns": 32, "box_tokens": 32}]
    if problem.head_size <= 128:
        shares_sm = [{"ctas_per_sm": 2, "tile_stages": n} for n in (2, 1) if n == 1 or is_small]
        alone = [{"columns": 128}] * (not is_short)
        changes[:0] = shares_sm if tiles > card.sm_count else alone
    options = (dataclasses.replace(tiling, **x) for x in changes)
    return next(x for x in options if x.fits(problem, card))
