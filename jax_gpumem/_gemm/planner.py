"""Picks a config by its predicted time. Nothing here is timed."""

import dataclasses
import functools
import math

import numpy as np

from jax_gpumem._card import Card
from jax_gpumem._core.contraction import nominal
from jax_gpumem._gemm import blackwell_planner, budget, config_rules, cost, menu
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.cost import Table, Workload

# A server sees every M up to this, and should not compile for most of them.
_SWEPT_M, _MAX_CUBINS = 4096, 12
_SWEEP = np.array([8, 16, 32, 48, 64, 96, 128, 192, *range(256, _SWEPT_M + 1, 128)])[:, None]
# Half the weight is spread evenly over the values of M, and half over its octaves.
_WEIGHTS = sum(
    np.diff(scale(_SWEEP), axis=0, prepend=scale(1)) / scale(_SWEPT_M) for scale in (abs, np.log)
)
# A kernel of each of these heights reads unaligned weights in place. With more rows, a faster
# kernel repays the padded copy that it needs.
HEIGHTS_WITHOUT_PADDING = 16, 32, 64, 128
# Beyond this size, a narrow tile was never the fastest.
_MAX_NARROW_EXTENT = 256
# Beyond this N, one row of tiles fills the card, and a second would only read the weights again.
_WIDE_N = 2048
# Up to these many blocks of K, a tile's height does not matter, and writing the result dominates.
_SHORT_K, _WRITE_BOUND_K = 8, 4
_L2_BYTES = 50e6
# Up to this M, neither stream-K nor a fine width was ever the fastest. Fine heights were not timed.
_FEW_ROWS = 128
# They must be predicted to win by this factor. An idle SM leaves power to the others, so in a long
# run a full wave gains less than it did in the short ones that were fitted.
_MIN_GAIN = 1.02


def choose_config(problem: Arrangement, card: Card, plain: bool = False) -> GemmConfig:
    """A `plain` product is dense and has no epilogue, so it may take any of the menu."""
    if card.has_tmem:
        return blackwell_planner.choose_config(problem, card)
    if not card.has_tma_gemm:
        return _cheapest(problem, Table(_guesses_for_mma_sync(problem, card), card), card)
    if problem.is_symbolic:
        return _cheapest(problem, Table(menu.COOPERATIVE + menu.PING_PONG), card)
    work, m = Workload.of(problem), nominal(problem.m.size)
    # The time goes in calls to NumPy, so this M and the sweep are priced together.
    rows = _times_on_hopper(work, np.concatenate([[[m]], _SWEEP]), card, plain)
    times, served_elsewhere = rows[0], most_rows_without_padding(problem)
    if served_elsewhere < m <= _SWEPT_M:
        times = np.where(_worth_compiling(work, rows[1:], served_elsewhere), times, np.inf)
    config = menu.FOR_HOPPER[np.argmin(times)]
    if not (problem.c.padded and budget.is_persistent(config)):
        return config
    if config.ping_pong and config.cluster_m > 1 and work.n > _WIDE_N:
        # Neighbouring tiles of unaligned rows share sectors, and a cluster writes those together.
        config = menu.tiling(config.tile_m, config.tile_n, 1, config.cluster_m, ping_pong=True)
    return dataclasses.replace(config, direct_store=True)


def most_rows_without_padding(problem: Arrangement) -> int:
    """Up to this M, weights that would be copied only to pad them are read in place, if any."""
    b = problem.b
    if not b.padded or b.transposed or problem.is_k_major(b) or b.dtype.itemsize != 2:
        return 0
    sharing = math.prod(run.size for run in problem.batch if run not in b.runs)
    return int(HEIGHTS_WITHOUT_PADDING[-1] // sharing)


def choose_for_pallas(problem: Arrangement, card: Card) -> GemmConfig:
    return _cheapest(problem, Table(menu.FOR_PALLAS), card)


def _times_on_hopper(work: Workload, m: np.ndarray, card: Card, plain: bool) -> np.ndarray:
    """The configs' times, in a row for each M. Those that do not suit an M come last."""
    table = _hopper_table()
    times = cost.microseconds(work, m, table, card)
    above, up_to = _heights_served(work, table)
    workspace = m * (4.0 * work.n * work.batch * table.split_k * (table.split_k > 1))
    # A split that was cut short would be another kernel.
    offered = table.cluster_k * table.split_k * table.stream_k <= work.k_blocks
    offered &= (table.tile_n >= budget.WGMMA_ROWS) | (work.n <= _MAX_NARROW_EXTENT)
    offered = offered & (above < m) & (m <= up_to) & (workspace <= budget.MAX_WORKSPACE_BYTES)
    offered &= ~table.fine_height | work.takes_fine_heights
    only_plain = np.s_[:, len(table.configs) - len(menu.ONLY_PLAIN) :]
    offered[only_plain] &= (m > _FEW_ROWS) & (plain and work.is_result_aligned)
    times[only_plain] *= _MIN_GAIN
    return np.where(offered, times, times * 1e6)


def _heights_served(work: Workload, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """The range of M that each config serves: an exclusive lower and an inclusive upper bound."""
    # Decoding gets the smallest tile that holds its rows.
    above = np.minimum(table.tile_m / 2, 32) * (table.tile_m > 16) * (work.k_blocks > _SHORT_K)
    up_to = table.tile_m if work.n > _WIDE_N else _MAX_NARROW_EXTENT
    # A hint goes to the largest array, which is the result where both its sides are above this.
    depth = work.k * work.operand_itemsize / work.result_itemsize
    past_the_cache = np.inf
    if work.k_blocks <= _WRITE_BOUND_K and work.n > depth:
        past_the_cache = max(depth, _L2_BYTES / (work.n * work.batch * work.result_itemsize))
    above = np.where(table.eviction_hint, past_the_cache, above)
    return above, np.where(table.tile_m < budget.WGMMA_ROWS, up_to, np.inf)


def _worth_compiling(work: Workload, sweep_times: np.ndarray, served_elsewhere: int) -> np.ndarray:
    """Marks the configs whose kernels together serve the sweep best. It does not see M.

    Values of M up to `served_elsewhere` take the kernels that read unaligned weights in place.
    """
    starts, sizes, has_workspace = _kernels()
    times = np.minimum.reduceat(sweep_times, starts, axis=1)
    slowdowns = times * (_WEIGHTS * (served_elsewhere < _SWEEP) / times.min(axis=1, keepdims=True))
    # A few rows are transposed rather than padded, and so take a K-major kernel in any case.
    room = _MAX_CUBINS - (not work.a_is_k_major)
    chosen, barred = np.zeros(len(starts), bool), np.zeros(len(starts))
    needs_sum_kernel = has_workspace
    if served_elsewhere:
        # Those split K too, and so have compiled the kernel that adds the parts.
        room -= len(HEIGHTS_WITHOUT_PADDING) + 1
        needs_sum_kernel = np.zeros_like(has_workspace)
    while room > 0:
        if room == 1:
            barred[needs_sum_kernel] = np.inf
        kernel = (slowdowns.sum(axis=0) + barred).argmin()
        chosen[kernel], barred[kernel], room = True, np.inf, room - 1
        slowdowns = np.minimum(slowdowns, slowdowns[:, kernel, None])
        if needs_sum_kernel[kernel]:
            needs_sum_kernel, room = np.zeros_like(has_workspace), room - 1
    return chosen.repeat(sizes)


@functools.cache
def _kernels() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each Hopper cubin: its first config, how many it has, and if it needs a workspace."""
    table = _hopper_table()
    parts = [menu.compiled_part(x) for x in table.configs]
    starts = np.flatnonzero([i == 0 or x != parts[i - 1] for i, x in enumerate(parts)])
    return starts, np.diff(starts, append=len(parts)), table.split_k[starts] > 1


@functools.cache
def _hopper_table() -> Table:
    return Table(menu.FOR_HOPPER)


def _cheapest(problem: Arrangement, table: Table, card: Card) -> GemmConfig:
    return table.configs[np.argmin(cost.predicted(problem, table, card))]


def _guesses_for_mma_sync(problem: Arrangement, card: Card) -> list[GemmConfig]:
    """Each tile that suits the card, whole and with K split as far as there are idle SMs."""
    whole = menu.for_mma_sync(card)
    if problem.is_symbolic:
        return whole
    split = (
        dataclasses.replace(
            x, split_k=min(card.sm_count // budget.blocks(problem, x), config_rules.MAX_SPLIT_K)
        )
        for x in whole
    )
    return whole + [budget.with_k_parts_cut(x, problem) for x in split if x.split_k > 1]
