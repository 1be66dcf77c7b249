"""Plans a ragged product. The sizes are on the device, so it goes by the groups' mean size."""

import dataclasses
import math

import numpy as np

from jax_gpumem._card import Card
from jax_gpumem._core.contraction import Side
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import budget, config_rules, cost, fused_planner, menu
from jax_gpumem._gemm.arrangement import TMA_GRANULE, Arrangement, Granule, Run, Stack, padding
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.fusion import Fusion, as_one_product
from jax_gpumem._gemm.support import SIZE_LIMIT
from jax_gpumem._ops.ragged.forms import Form

# A gather addresses its table in units of this size, with 32-bit offsets.
UNIT_BYTES = 16
# With more accumulators per thread, the scheduler would run out of registers.
_MAX_ACCUMULATORS = 128
# A pair along M wastes half a block of rows in each group, on average.
_ROWS_FOR_PAIRS = 1024
# Microseconds between two tiles of rows, of which fewer chunks wait in registers.
_PAUSE = 0.4
# In short groups most loads wait for memory, and a cluster waits for its slowest.
_SHARED_LOADS = 0.02
# cp.async keeps up while the gathered side of a tile is half the other. Beyond that, it adds this.
_FREE_GATHER, _GATHER = 0.5, 0.2
# By its peak rates, an A100 multiplies this many elements of a tile while L2 sends one row of it.
_ELEMENTS_PER_LOADED_ROW = 64
# Sorting the groups takes a launch, and time that grows with their number. Within these limits that
# is about a hundredth of the product, which is all that is lost if the groups are of one size.
_LEAST_FLOPS_TO_BALANCE, _MOST_GROUPS_TO_BALANCE = 2**37, 512
_CANDIDATES = tuple(
    config
    for config in (menu.tiling(128, 256, 1, 2), *menu.COOPERATIVE, *menu.PING_PONG)
    if budget.accumulator_registers(config) <= _MAX_ACCUMULATORS
)


@dataclasses.dataclass(frozen=True)
class RaggedArrangement(Arrangement):
    """Its one batch axis counts the groups."""

    form: Form
    gathered: Side | None
    """The operand whose rows the kernel finds through indices."""
    terms: int = 1
    """How many products of such stacks it adds."""

    @property
    def rows(self) -> int:
        return (self.k if self.form is Form.DEPTH else self.m).size


def arrange(
    form: Form,
    sizes: dict[str, int],
    operand_dtype: np.dtype,
    result_dtype: np.dtype,
    granule: Granule = TMA_GRANULE,
    gathered: Side | None = None,
) -> RaggedArrangement:
    """`sizes` are by the letters of `form`, whose code points become the labels."""
    runs = {letter: Run((ord(letter),), size) for letter, size in sizes.items()}
    m, k = ("m", "r") if form is Form.DEPTH else ("r", "k")
    lhs, rhs, out = form.letters(gathered)

    def stack(stored: str, dtype: np.dtype) -> Stack:
        # wgmma transposes only 16-bit operands.
        order = stored.replace(k, "") + k if dtype.itemsize == 4 and stored != out else stored
        kept = tuple(runs[x] for x in order)
        return Stack(kept, dtype, order != stored, padding(kept, (runs["g"],), dtype, granule))

    stacks = stack(lhs, operand_dtype), stack(rhs, operand_dtype), stack(out, result_dtype)
    if gathered is not None and stacks[gathered].nbytes >= UNIT_BYTES * 2**32:
        return arrange(form, sizes, operand_dtype, result_dtype, granule)
    matrix = runs[m], runs["n"], runs[k]
    return RaggedArrangement(False, *stacks, *matrix, (runs["g"],), form, gathered)


def complete(
    problem: RaggedArrangement, config: GemmConfig | None, card: Card, fusion: Fusion | None
) -> GemmConfig:
    """Fits `config` to the form, or picks one. Raises an `Obstacle` if no kernel can run it."""
    config = config or _choose_config(problem, card, fusion)
    if budget.is_split(config) or config.split_k > 1 or config.k_group_size > 1:
        raise Obstacle(
            "the ragged kernels take neither k_group_size nor a split K, and tiles under 64 only"
            " with mma_sync"
        )
    config_rules.check_for_card(config, card)
    if (needed := budget.accumulator_registers(config)) > _MAX_ACCUMULATORS:
        raise Obstacle(
            f"the tile needs {needed} accumulator registers per thread, and the ragged kernel has"
            f" room for {_MAX_ACCUMULATORS}"
        )
    config = _for_the_form(problem, config, card)
    if most_blocks(problem, config, fusion) >= SIZE_LIMIT:
        raise Obstacle("it could have 2^31 tiles or more")
    return config


def most_blocks(problem: RaggedArrangement, config: GemmConfig, fusion: Fusion | None) -> int:
    """The most blocks that any group sizes can give, as each group may end in a partial block."""
    width = problem.c.shape[-1] * (fusion.expression.products if fusion else 1)
    columns = math.ceil(width / (config.tile_n * config.cluster_n))
    rows = problem.m.size / (config.tile_m * config.cluster_m)
    if problem.form is Form.DEPTH:
        return math.ceil(rows) * columns * problem.batch_size
    return (math.floor(rows) + problem.batch_size + 1) * columns


def is_worth_balancing(problem: RaggedArrangement) -> bool:
    """Only a weight gradient's tiles differ in length. One or two groups leave nothing to order."""
    flops = 2 * problem.m.size * problem.n.size * problem.k.size
    return (
        problem.form is Form.DEPTH
        and flops >= _LEAST_FLOPS_TO_BALANCE
        and 2 < problem.batch_size <= _MOST_GROUPS_TO_BALANCE
    )


def _for_the_form(problem: RaggedArrangement, config: GemmConfig, card: Card) -> GemmConfig:
    """A config travels into the gradients, so what a form cannot use is dropped, not refused."""
    # A gathered tile is not shared, and a pair's leader cannot see to its peer's stages.
    unpaired = card.has_tmem and (problem.form is Form.DEPTH or problem.gathered is not None)
    config = dataclasses.replace(
        config,
        cluster_m=1 if unpaired or problem.gathered is Side.RHS else config.cluster_m,
        cluster_n=1 if problem.gathered is Side.LHS else config.cluster_n,
        static_schedule=card.has_tmem,
        direct_store=False,
        eviction_hint=False,
    )
    stages = config.stages and min(config.stages, budget.most_stages(config, card))
    return dataclasses.replace(config, stages=stages)


def _choose_config(problem: RaggedArrangement, card: Card, fusion: Fusion | None) -> GemmConfig:
    if card.has_tmem:
        return _for_blackwell(problem)
    return _cheapest(problem, card, fusion) if card.has_tma_gemm else _for_mma_sync(problem, card)


def _for_mma_sync(problem: RaggedArrangement, card: Card) -> GemmConfig:
    """There are no timings to fit, so it counts what the busiest SM multiplies and loads."""
    table = cost.Table(menu.for_mma_sync(card), card)
    turns = np.ceil(table.blocks(*_as_dense(problem, table, products=1)) / card.sm_count)
    step = table.tile_m * table.tile_n + _ELEMENTS_PER_LOADED_ROW * (table.tile_m + table.tile_n)
    return table.configs[np.argmin(turns * step)]


def _for_blackwell(problem: RaggedArrangement) -> GemmConfig:
    is_paired = problem.m.size >= _ROWS_FOR_PAIRS * problem.batch_size
    return menu.tiling(budget.TMEM_LANES, 256 if problem.n.size > 128 else 128, 1 + is_paired)


def _cheapest(problem: RaggedArrangement, card: Card, fusion: Fusion | None) -> GemmConfig:
    products = fusion.expression.products if fusion else 1
    table = cost.Table(
        [
            config
            for config in _CANDIDATES
            if config == _for_the_form(problem, config, card)
            and (products == 1 or config.tile_n in fused_planner.GATED_WIDTHS)
        ]
    )
    times = microseconds(problem, table, card, products)
    if fusion is not None:
        blocks = table.blocks(*_as_dense(problem, table, products))
        times = times + fused_planner.exposed_microseconds(problem, fusion, table, blocks, card)
    return table.configs[np.argmin(times)]


def microseconds(
    problem: RaggedArrangement, table: cost.Table, card: Card, products: int = 1
) -> np.ndarray:
    """For each config: the dense kernel's cost model, and what an H100 showed that to miss."""
    work, m = _as_dense(problem, table, products)
    times = cost.microseconds(work, m, table, card)
    if problem.form is not Form.DEPTH:
        times = times + table.turns(table.blocks(work, m), card) * _PAUSE * ~table.ping_pong
        if problem.rows <= _ROWS_FOR_PAIRS * problem.batch_size:
            times = times * (1 + _SHARED_LOADS * table.multicasts)
    if problem.gathered is not None:
        gathered, other = (table.tile_m, table.tile_n)[:: 1 if problem.gathered is Side.LHS else -1]
        # The mma.sync kernel loads by cp.async in any case.
        excess = np.maximum(gathered / other - _FREE_GATHER, 0) * ~table.mma_sync
        times = times * (1 + _GATHER * excess)
    return times


def _as_dense(
    problem: RaggedArrangement, table: cost.Table, products: int
) -> tuple[cost.Workload, cost.Sizes]:
    """A product that takes about as long, and its M."""
    work, groups = cost.Workload.of(as_one_product(problem, products)), problem.batch_size
    if problem.form is Form.DEPTH:
        # On average, a group's last block of K is half empty.
        k = problem.rows // groups + budget.ROW_BYTES // (2 * work.operand_itemsize)
        return work._replace(k=k, a_batch=groups, b_batch=groups), problem.m.size
    # A group's last block of rows is half empty. We price one tall product, a B per group.
    used, height = min(groups, problem.rows), table.tile_m * table.cluster_m
    m = used * np.maximum(height, problem.rows / used + height / 2)
    return work._replace(k=work.k * problem.terms, batch=1, b_batch=used), m
