"""Predicts a product's time in microseconds, for many configs and values of M at once.

The constants were fitted on an H100 and an H200, over random shapes, and are given at an H100's
rates. Those of the tensor cores and of the memory are scaled by a card's own. The rest are kept, so
elsewhere its times are estimates.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from jax_gpumem._card import MAX_SHARED_BYTES, Card
from jax_gpumem._core.contraction import nominal
from jax_gpumem._core.rates import rates_of
from jax_gpumem._gemm import budget
from jax_gpumem._gemm.arrangement import LINE_BYTES, LONG_ROW_BYTES, TMA_GRANULE, Arrangement, Stack
from jax_gpumem._gemm.config import GemmConfig

LAUNCH = 2.27
# A step, which is one block of K on one SM, takes the longest of three times: multiplying each
# element of the tile, writing each row of the stage, and fetching each cache line.
_MULTIPLY = 1.67e-5
_WRITE_ROW = 8.34e-4
_FETCH_LINE = 3.81e-4
# Writing takes longer for a row of zeros, and where the stage comes from several CTAs.
_FILL_ROW = 2.21e-4
_SHARE_STAGE = 0.0715
# A row that straddles two lines costs two, and this many more if it splits their sectors.
_SPLIT_SECTORS = 1.61
# Multiplying takes this many times as long with three stages, without `ping_pong`, or in 256 rows.
_SHORT_RING = 1.07
_COOPERATIVE = 1.01
_TALL = 1.03
# Steps are this many times as long with several CTAs on an SM, or with `cluster_k` > 1.
_CROWDED = 1.23
_CLUSTER_SPLIT = 1.07
# A load's round trip, which the other stages hide.
_LATENCY = 0.691
# The whole card's limits: a byte of memory, a line of L2, and power, as a share of full speed.
_READ_BYTE = 3.29e-7
_WRITE_BYTE = 3.79e-7
_L2_LINE = 6.79e-6
_POWER = 0.806
# The fit's runs were too short to stay at that limit. From this many microseconds and blocks of K,
# a tile of up to 128 x 128 counts as this many times slower, since it reads more. Whole training
# steps that preferred such tiles took 2 to 5% longer.
_SUSTAINED_TIME, _SUSTAINED_K, _SMALL_TILE_POWER = 400, 32, 1.05
# Tiles are dealt down the columns, so neighbouring SMs ask L2 for the same lines of B at once. With
# a fine height, it is A. Such a line costs this share of another.
_SHARED_LINE = 0.658
# Where the weights' rows straddle lines, a tile reads as if it were this much wider.
_OVERFETCHED_COLUMNS = 8
# An eviction hint cuts the time for writing to this share.
_HINTED_WRITE = 0.833
# Between two tiles: a fixed time, and one for each element.
_NEXT_TILE = 0.137
_PAUSE = 2.46e-5
_PING_PONG_PAUSE = 1.31e-5
# With a fine height, no part of a tile waits in registers. So without ping-pong, all SMs store
# whole tiles at once, and each element takes this much longer.
_FINE_PAUSE = 9e-5
# The time to store each element of the last tile, which nothing overlaps.
_STORE = 2.71e-5
# Pauses and stores are this many times as long where TMA cannot store the rows.
_UNALIGNED_STORE = 1.38
_MULTICAST_START = 0.176
# A split kernel's CTAs start with an empty pipeline, and end by adding their partial sums.
_RESTART = 1.75
_FINISH = 0.38
_FINISH_PART = 0.0459
_FINISH_ELEMENT = 1.38e-4
_SUM_KERNEL = 2
_WORKSPACE_ELEMENT = 1.11e-6
# Memory takes about this many times as long to write sectors that arrive in parts.
_UNALIGNED_WRITE = 2
_SECTOR_BYTES = 32
# This one is an estimate, and was not fitted.
_MMA_SYNC_SLOWDOWN = 1.6
# One for each of `fix_up_terms`. tools/measure_planner.py fits them.
FIX_UP = np.array([2.43, 3.07e-5, 2.65e-7, 1.50e-4])
# In ping-pong, a next tile of this many multiplications hides half of that time.
_HALF_HIDDEN = 5.63e5
# The children of a node, in the tree that adds stream-K's parts.
_CHILDREN = 8
# A cluster lies within one GPC. By its size, the share of the SMs that such clusters can fill.
_FILLED_SHARE = np.array([0, 132, 132, 117, 120, 110, 102, 105, 120]) / 132

Sizes = int | np.ndarray


class Workload(NamedTuple):
    """All that the model knows of a product, but for M."""

    n: int
    k: int
    batch: int
    a_batch: int
    b_batch: int
    operand_itemsize: int
    result_itemsize: int
    a_is_k_major: bool
    b_is_k_major: bool

    @classmethod
    def of(cls, problem: Arrangement) -> Self:
        def matrices(stack: Stack) -> int:
            return math.prod(nominal(run.size) for run in problem.batch if run in stack.runs)

        a, b, c = problem.a, problem.b, problem.c
        return cls(
            *(nominal(problem.n.size), nominal(problem.k.size)),
            *(problem.batch_size, matrices(a), matrices(b)),
            *(a.dtype.itemsize, c.dtype.itemsize),
            *(problem.is_k_major(a), problem.is_k_major(b)),
        )

    @property
    def k_blocks(self) -> int:
        return math.ceil(self.k * self.operand_itemsize / budget.ROW_BYTES)

    @property
    def is_result_aligned(self) -> bool:
        return self.n * self.result_itemsize % TMA_GRANULE.row_bytes == 0

    @property
    def takes_fine_heights(self) -> bool:
        has_halves = self.operand_itemsize == self.result_itemsize == 2
        return has_halves and self.a_is_k_major and self.is_result_aligned

    def reading_time(self, m: Sizes) -> np.ndarray:
        rows = np.multiply(m, 1.0 * self.a_batch) + self.n * self.b_batch
        return rows * (self.k * self.operand_itemsize * _READ_BYTE)

    def writing_time(self, m: Sizes) -> np.ndarray:
        return np.multiply(m, self.n * self.batch * self.result_itemsize * _WRITE_BYTE)


class Table:
    """Configs, with an array for each of their fields."""

    def __init__(self, configs: Sequence[GemmConfig], card: Card | None = None) -> None:
        self.configs = tuple(configs)
        complete = [budget.with_stages(x, card) for x in configs]

        def field(name: str) -> np.ndarray:
            return np.array([getattr(x, name) for x in complete], float)

        self.tile_m, self.tile_n = field("tile_m"), field("tile_n")
        self.cluster_m, self.cluster_n = field("cluster_m"), field("cluster_n")
        self.cluster_k, self.split_k = field("cluster_k"), field("split_k")
        self.stages, self.stream_k = field("stages"), field("stream_k")
        self.has_stream_k = any(x.stream_k > 1 for x in configs)
        self.ping_pong, self.mma_sync = field("ping_pong") > 0, field("mma_sync") > 0
        self.eviction_hint = field("eviction_hint") > 0
        self.multicasts = self.cluster_m * self.cluster_n > 1
        self.fine_height = np.array([budget.has_fine_height(x) for x in configs])
        self.is_tall = np.where(self.fine_height, self.tile_n, self.tile_m) > 128
        self.cluster_size = np.array([budget.cluster_size(x) for x in configs])
        self.persistent = np.array([budget.is_persistent(x) for x in configs])
        stage_bytes = [budget.pipeline_bytes(x, card) for x in complete]
        self.ctas_per_sm = np.where(self.persistent, 1, MAX_SHARED_BYTES // np.array(stage_bytes))

    def blocks(self, work: Workload, m: Sizes) -> np.ndarray:
        """For each config, the number of blocks, which are the clusters' units of work."""
        rows = np.ceil(m / (self.tile_m * self.cluster_m))
        columns = np.ceil(work.n / (self.tile_n * self.cluster_n))
        return rows * (columns * work.batch * self.split_k)

    def wave(self, card: Card) -> np.ndarray:
        """How many blocks give each SM one tile."""
        sms = np.round(card.sm_count * _FILLED_SHARE[self.cluster_size])
        return np.maximum(sms // self.cluster_size, 1)

    def turns(self, blocks: np.ndarray, card: Card) -> np.ndarray:
        """How many tiles the busiest SM takes. With stream-K, that includes a share of one."""
        waves = blocks / self.wave(card)
        if not self.has_stream_k:
            return np.ceil(waves)
        whole, rest = np.divmod(waves, 1)
        return whole + np.maximum(rest, (rest > 0) / self.stream_k)


def predicted(problem: Arrangement, table: Table, card: Card) -> np.ndarray:
    """The microseconds that each config takes for this product."""
    return microseconds(Workload.of(problem), nominal(problem.m.size), table, card)


def microseconds(work: Workload, m: Sizes, table: Table, card: Card) -> np.ndarray:
    """The time of each config. If `m` is a column, the result has a row for each of its values."""
    rates, blocks = rates_of(card), table.blocks(work, m)
    turns = table.turns(blocks, card)
    waves = np.ceil(turns / table.ctas_per_sm)
    if table.has_stream_k:
        waves = np.where(table.stream_k > 1, turns, waves)
    steps = np.ceil(work.k_blocks / (table.cluster_k * table.split_k))
    all_steps = blocks * (table.cluster_size * steps)
    multiply, step, lines_a, lines_b = _step(work, m, table, rates.arithmetic)
    step = step * np.where(turns > waves, _CROWDED, 1)
    common = np.where(table.fine_height, lines_a, lines_b) * _share_in_common(work, m, table, turns)
    lines = lines_a + lines_b - (1 - _SHARED_LINE) * common

    area = table.tile_m * table.tile_n
    storing = work.result_itemsize / 2 * (1 if work.is_result_aligned else _UNALIGNED_STORE)
    pause = _PAUSE + _FINE_PAUSE * table.fine_height * (1 - 1 / turns)
    pause = np.where(table.ping_pong, _PING_PONG_PAUSE, pause) * table.persistent * storing
    reading = work.reading_time(m)
    if not work.b_is_k_major:
        overfetches = _straddles(work.n * work.operand_itemsize) & (m < work.n)
        reading = reading * (1 + _OVERFETCHED_COLUMNS / table.tile_n * overfetches)
    writing = work.writing_time(m) * np.where(table.eviction_hint, _HINTED_WRITE, 1)
    at_full_power = all_steps * (multiply * _POWER / card.sm_count)
    busy = _smooth_maximum(
        turns * (steps * step + (pause * area + _NEXT_TILE)),
        waves * (steps * _LATENCY / (table.stages - 1)),
        all_steps * lines * _L2_LINE,
        at_full_power,
        (reading + writing * (1 if work.is_result_aligned else _UNALIGNED_WRITE)) / rates.memory,
    )
    is_sustained = (at_full_power > _SUSTAINED_TIME) & (work.k_blocks >= _SUSTAINED_K)
    busy = busy * np.where(is_sustained & (area <= 128 * 128), _SMALL_TILE_POWER, 1)

    stored = np.minimum(m, table.tile_m) * np.minimum(work.n, table.tile_n)
    last_tile = stored * np.where(table.cluster_k > 1, _FINISH_ELEMENT, _STORE * storing)
    finish = last_tile + (_FINISH + _FINISH_PART * table.cluster_k + _RESTART)
    ending = np.where(table.persistent, last_tile, waves * finish - _RESTART)
    workspace = m * (table.split_k * (_WORKSPACE_ELEMENT * work.n * work.batch)) + _SUM_KERNEL
    if table.has_stream_k:
        ending = ending + fix_up_terms(work, blocks, table, card) @ FIX_UP
    start = LAUNCH + _MULTICAST_START * table.multicasts
    return start + busy + ending + workspace * (table.split_k > 1)


def fix_up_terms(work: Workload, blocks: np.ndarray, table: Table, card: Card) -> np.ndarray:
    """What adding stream-K's parts costs, in four counts along a new last axis.

    They are the tree's levels, the elements of the parts that one warp reads in turn, those that
    pass through the workspace, and those of a second part, if a cluster's run covers two tiles.
    """
    wave, area = table.wave(card), table.tile_m * table.tile_n
    whole_waves = np.floor(blocks / wave)
    rest = blocks - whole_waves * wave
    parts = np.minimum(wave / np.maximum(rest, 1), np.where(rest > 0, table.stream_k, 1))
    covers_two = parts < np.where(rest > 0, table.stream_k, 1)
    upper_levels = (parts > _CHILDREN) * 1.0 + (parts > _CHILDREN**2)
    reads = upper_levels * (_CHILDREN - 1) + parts / _CHILDREN**upper_levels - 1
    passed = rest * (parts - 1) * (table.cluster_size * area)
    hiding = table.ping_pong * (area * work.k_blocks / _HALF_HIDDEN) * (whole_waves > 0)
    terms = (parts > 1) + upper_levels, reads * area, passed, covers_two * area
    return np.stack(terms, axis=-1) / (1 + hiding[..., None])


def _share_in_common(work: Workload, m: Sizes, table: Table, turns: np.ndarray) -> np.ndarray:
    """The share of one operand's loads that repeat a neighbour's. Parts of one tile share none."""
    rows = np.ceil(m / (table.tile_m * table.cluster_m))
    columns = np.ceil(work.n / (table.tile_n * table.cluster_n))
    neighbours = np.where(table.fine_height, columns, rows)
    return (1 - 1 / neighbours) * (table.cluster_k == 1) * (np.floor(turns) / turns)


def _step(
    work: Workload, m: Sizes, table: Table, arithmetic: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For one step along K: its time to multiply, its whole time, and a CTA's lines of A and B."""
    multiply = table.tile_m * table.tile_n * np.where(table.stages < 4, _SHORT_RING, 1) * _MULTIPLY
    multiply *= np.where(table.ping_pong, 1, _COOPERATIVE) * np.where(table.is_tall, _TALL, 1)
    multiply *= np.where(table.mma_sync, _MMA_SYNC_SLOWDOWN, 1) / arithmetic
    write_a, lines_a = _load(work, m, table.tile_m, work.a_is_k_major)
    write_b, lines_b = _load(work, work.n, table.tile_n, work.b_is_k_major)
    write = write_a + (write_b + _SHARE_STAGE * table.multicasts)
    lines_a, lines_b = lines_a / table.cluster_n, lines_b / table.cluster_m
    step = np.maximum(np.maximum(multiply, write), _FETCH_LINE * (lines_a + lines_b))
    return multiply, step * np.where(table.cluster_k > 1, _CLUSTER_SPLIT, 1), lines_a, lines_b


def _load(
    work: Workload, extent: Sizes, tile: np.ndarray, k_major: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For one operand's share of a step: the time to write it, and its cache lines."""
    row_bytes = np.multiply(work.k if k_major else extent, work.operand_itemsize)
    straddles = _straddles(row_bytes)
    more_lines = straddles * (1 + _SPLIT_SECTORS * (row_bytes % _SECTOR_BYTES != 0))
    rows = np.minimum(extent, tile)
    if k_major:
        return _WRITE_ROW * rows, rows * (1 + more_lines)
    rows = np.ceil(rows / budget.PANEL) * budget.PANEL
    zeros = straddles * (-extent % budget.PANEL)
    # If the tile is not whole panels, this share of the tiles start within a line.
    more_lines = np.maximum(more_lines, 1 - np.gcd(tile.astype(int), budget.PANEL) / budget.PANEL)
    return _WRITE_ROW * rows + _FILL_ROW * zeros, rows * (1 + more_lines)


def _straddles(row_bytes: Sizes) -> np.ndarray | np.bool:
    """Whether rows start within cache lines, after any padding."""
    unpadded = np.logical_or(row_bytes % TMA_GRANULE.row_bytes == 0, row_bytes <= LONG_ROW_BYTES)
    return unpadded & (row_bytes % LINE_BYTES != 0)


def _smooth_maximum(*times: np.ndarray) -> np.ndarray | np.float64:
    """Two limits that are near each other slow a kernel more than either would."""
    return np.cbrt(sum(x * x * x for x in times))
