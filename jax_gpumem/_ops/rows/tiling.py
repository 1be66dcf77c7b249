"""How the kernel's threads share a row."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_gpumem._cuda.buffer_kernel import ceil_div
from jax_gpumem._errors import Obstacle
from jax_gpumem._integers import round_up
from jax_gpumem._ops.rows.formula import Formula, Role

PIECE = 8
# An SM has four schedulers, each with registers for whole warps.
_SCHEDULERS, _REGISTERS_PER_LANE, _MOST_WARPS = 4, 512, 64
# Under 8 lanes, a load would take less than a cache line of each row.
_LANES = 8, 16, *range(32, 1024 + 1, 32)
_THREADS = 128
_MOST_PIECES = 4
_MOST_REGISTERS = 216
# Estimates: for addresses and the row's own values, and for what a piece keeps between passes.
_OWN_REGISTERS, _KEPT_REGISTERS = 40, 10
# Up to this many rows, all are on the card at once, so each CTA takes just one.
_FEW_ROWS = 256
# A shorter row would not occupy a CTA.
_LONG_ROW = _THREADS * PIECE
_MOST_THIN_LANES = 512


def is_thin(shape: Sequence[int]) -> bool:
    """Whether it has a few long rows, as in decoding. A kernel then waits only for latencies."""
    return math.prod(shape[:-1]) <= _FEW_ROWS and shape[-1] >= _LONG_ROW


class Tiling(NamedTuple):
    lanes: int
    """The threads that hold one row."""
    pieces: int
    """How many runs of `PIECE` columns each holds."""
    threads: int
    holds_columns: bool = False
    """Whether a thread fetches the operands that vary only by column together with its row."""

    def ctas_per_sm(self, registers: int) -> int:
        """If each thread takes that many."""
        warps = _SCHEDULERS * (_REGISTERS_PER_LANE // round_up(registers, 8))
        return min(warps, _MOST_WARPS) * 32 // self.threads


def tiling_for(formula: Formula, dtypes: Sequence[np.dtype], columns: int) -> Tiling:
    """Few lanes for a row spend the least on its sums, as long as their registers last."""
    if columns % PIECE:
        raise Obstacle(f"a row has {columns} elements, which is no multiple of {PIECE}")
    pairs = zip(dtypes, formula.operands, strict=True)
    words = sum(PIECE * x.itemsize // 4 for x, role in pairs if role is Role.MATRIX)
    # A thread holds this row and the next.
    per_piece = 2 * words + PIECE * formula.results.count(Role.PER_COLUMN) + _KEPT_REGISTERS

    def fits(x: Tiling) -> bool:
        registers = _OWN_REGISTERS + x.pieces * per_piece
        is_small = x.pieces <= _MOST_PIECES and registers <= _MOST_REGISTERS
        return is_small and x.ctas_per_sm(registers) > 0

    tilings = (Tiling(x, ceil_div(columns, PIECE * x), x * max(1, _THREADS // x)) for x in _LANES)
    if not (fitting := list(filter(fits, tilings))):
        raise Obstacle(f"a row of {columns} elements does not fit in an SM's registers")
    return min(fitting, key=lambda x: x.lanes * x.pieces)


def for_latency(tiling: Tiling, formula: Formula, shape: Sequence[int]) -> Tiling:
    """For a thin shape: more threads to a row, which start all their loads at once."""
    pieces = ceil_div(shape[-1], PIECE * _MOST_THIN_LANES)
    lanes = round_up(ceil_div(shape[-1], PIECE * pieces), 32)
    # An operand's piece takes up to `PIECE` registers.
    held = Tiling(lanes, pieces, lanes, holds_columns=True)
    registers = _OWN_REGISTERS + pieces * (PIECE * len(formula.operands) + _KEPT_REGISTERS)
    suits = is_thin(shape) and Role.PER_COLUMN not in formula.results
    return held if suits and held.ctas_per_sm(registers) else tiling
