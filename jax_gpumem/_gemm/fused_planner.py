"""Plans a product with an epilogue."""

import dataclasses
import functools

import numpy as np

from jax_gpumem._card import HOPPER, MAX_SHARED_BYTES, Card
from jax_gpumem._core.contraction import nominal
from jax_gpumem._epilogue.expression import OPERATIONS, REPRODUCIBLE
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import blackwell_planner, budget, cost, menu, planner, thin_planner
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.fusion import Fusion, as_one_product, tma_operands

# Each half of a gated tile must be whole panels, and whole chunks of the result.
GATED_WIDTHS = (128, 256)
# Up to this many rows, the split kernel swaps a gate's operands, and multiplies no rows of padding.
_MAX_THIN_GATE_ROWS = 32
# Microseconds for one element on one SM, as measured on an H100: an operation, rounding and storing
# a result, and waiting for a whole matrix that TMA has not fetched ahead.
_OPERATION, _RESULT, _DIRECT_READ = 0.8e-5, 4e-5, 15e-5
# Ping-pong hides all but this share of that time behind the other warpgroup's main loop.
_SHARE_IN_PING_PONG = 0.3
# Beside more accumulators than this, only a light epilogue finds registers enough.
_MAX_HEAVY_ACCUMULATORS, _LIGHT_WORK = 128, 40
# So does one that accumulates, with at most this many of these operations.
_SIMPLE_WORK, _SIMPLE_OPERATIONS = 6, REPRODUCIBLE | {"mul"}
_MAX_TMA_OPERANDS = 2
# Buffers for operands that come by TMA may take the place of stages, down to this many stages.
_MIN_STAGES = 4
# At the card's power limit, these tiles are this many times slower than in a 1 x 2 cluster.
_SLOWDOWN_AT_THE_POWER_LIMIT = {
    menu.tiling(128, 128, ping_pong=True): 1.1,
    menu.tiling(128, 128, 2, ping_pong=True): 1.05,
}
# A product reaches that limit beyond this many microseconds and blocks of K.
_SUSTAINED_TIME, _SUSTAINED_K = 25, 8


def choose_config(problem: Arrangement, fusion: Fusion, card: Card) -> GemmConfig:
    products = fusion.expression.products
    wide = as_one_product(problem, products)
    if card.has_tmem and products > 1:
        return blackwell_planner.persistent_config(wide, card)
    if card.compute_capability != HOPPER:
        return planner.choose_config(wide, card)
    if products > 1 and not fusion.reductions and nominal(wide.m.size) <= _MAX_THIN_GATE_ROWS:
        return thin_planner.choose_config(wide, card, min(GATED_WIDTHS))
    # A split kernel has too few tiles for the epilogue to matter.
    may_split = products == 1 and not fusion.reductions
    if may_split and budget.is_split(plain := planner.choose_config(wide, card)):
        return plain
    table = _candidates(products > 1, _is_light(fusion) or _only_accumulates(problem, fusion))
    work, m = cost.Workload.of(wide), nominal(wide.m.size)
    epilogues = exposed_microseconds(problem, fusion, table, table.blocks(work, m), card)
    times = cost.microseconds(work, m, table, card) + epilogues
    return fastest(table, times, work) if products == 1 else table.configs[np.argmin(times)]


def fastest(table: cost.Table, times: np.ndarray, work: cost.Workload) -> GemmConfig:
    """By its predicted `times`, and by the power that it draws."""
    if times.min() > _SUSTAINED_TIME and work.k_blocks > _SUSTAINED_K:
        times = times * [_SLOWDOWN_AT_THE_POWER_LIMIT.get(x, 1) for x in table.configs]
    return table.configs[np.argmin(times)]


def exposed_microseconds(
    problem: Arrangement, fusion: Fusion, table: cost.Table, blocks: np.ndarray, card: Card
) -> np.ndarray:
    """The time that the epilogue adds to each config. `blocks` counts each one's units of work."""
    turns = table.turns(blocks, card)
    exposed = 1 + (turns - 1) * np.where(table.ping_pong, _SHARE_IN_PING_PONG, 1)
    return exposed * [_epilogue_microseconds(problem, fusion, x, card) for x in table.configs]


def fitted(
    problem: Arrangement, fusion: Fusion, config: GemmConfig, card: Card
) -> tuple[GemmConfig, int]:
    """The config with its stages, and how many operands get buffers for TMA beside them."""
    is_persistent = budget.is_persistent(config)
    if fusion.reductions and not (is_persistent and card.compute_capability == HOPPER):
        raise Obstacle("the epilogue reduces, which only Hopper's persistent kernel does")
    if fusion.expression.products > 1:
        if config.tile_n not in GATED_WIDTHS:
            raise Obstacle("only a tile_n of 128 or 256 holds both products")
        if config.mma_sync or config.split_k > 1 or (card.has_tmem and not is_persistent):
            raise Obstacle(
                "only the persistent kernels, and Hopper's split kernel without split_k, make both"
            )
        if problem.swapped:
            raise Obstacle("the weights do not give the result's contiguous axis")
    complete = budget.with_stages(config, card)
    assert complete.stages is not None
    fewest = config.stages or min(complete.stages, _MIN_STAGES)
    # The loads run ahead within one slab, or two.
    if is_persistent and config.tile_m <= budget.WGMMA_ROWS * (2 if config.ping_pong else 4):
        for count in range(min(len(tma_operands(problem, fusion)), _MAX_TMA_OPERANDS), 0, -1):
            room = MAX_SHARED_BYTES - budget.matrix_buffer_bytes(config, card, count)
            for stages in range(complete.stages, fewest - 1, -1):
                shorter = dataclasses.replace(config, stages=stages)
                if budget.reserved_shared_bytes(shorter, card) <= room:
                    return shorter, count
    return complete, 0


def has_registers(config: GemmConfig, fusion: Fusion) -> bool:
    """Whether the epilogue finds enough of them beside the config's accumulators."""
    return _is_light(fusion) or _suits_any_epilogue(config)


def _suits_any_epilogue(config: GemmConfig) -> bool:
    return budget.accumulator_registers(config) <= _MAX_HEAVY_ACCUMULATORS


def _is_light(fusion: Fusion) -> bool:
    expression = fusion.expression
    is_plain = len(expression.results) == 1 and not (fusion.operands or fusion.reductions)
    return is_plain and expression.work <= _LIGHT_WORK


def _only_accumulates(problem: Arrangement, fusion: Fusion) -> bool:
    """Whether it updates a matrix in place, by a little arithmetic that reads no other array."""
    arrays = [i for i, x in enumerate(fusion.operands) if x.runs]
    operations = [x.op for x in fusion.expression.nodes if x.op in OPERATIONS]
    return (
        len(fusion.expression.results) == fusion.stored == 1
        and arrays == tma_operands(problem, fusion) == [fusion.donated]
        and len(operations) <= _SIMPLE_WORK
        and _SIMPLE_OPERATIONS.issuperset(operations)
    )


@functools.cache
def _candidates(gated: bool, light: bool) -> cost.Table:
    return cost.Table(
        [
            config
            for config in menu.COOPERATIVE + menu.PING_PONG
            if (not gated or config.tile_n in GATED_WIDTHS)
            and (light or _suits_any_epilogue(config))
        ]
    )


def _epilogue_microseconds(
    problem: Arrangement, fusion: Fusion, config: GemmConfig, card: Card
) -> float:
    """The time of the epilogue for one tile."""
    expression = fusion.expression
    each = _OPERATION * fusion.work + _RESULT * fusion.stored
    if matrices := len(tma_operands(problem, fusion)):
        each += _DIRECT_READ * (matrices - fitted(problem, fusion, config, card)[1])
    return each * config.tile_m * config.tile_n / expression.products
