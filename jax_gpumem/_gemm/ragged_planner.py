"""Plans a ragged product. It has not been timed, so tiles follow from the groups' mean size."""

import dataclasses

import numpy as np

from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import budget, menu
from jax_gpumem._gemm.arrangement import TMA_GRANULE, Arrangement, Granule, Run, Stack, padding
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.support import SIZE_LIMIT
from jax_gpumem._ragged import Form

# A pair along M wastes half a block of rows in each group, on average.
_ROWS_FOR_PAIRS = 1024
_MAX_ACCUMULATORS = 128


def arrange(
    form: Form,
    sizes: dict[str, int],
    operand_dtype: np.dtype,
    result_dtype: np.dtype,
    granule: Granule = TMA_GRANULE,
) -> Arrangement:
    """`sizes` are by the letters of `form`, whose code points become the labels."""
    runs = {letter: Run((ord(letter),), size) for letter, size in sizes.items()}
    m, k = ("m", "r") if form is Form.DEPTH else ("r", "k")
    lhs, rhs, out = form.value.replace("->", ",").split(",")

    def stack(stored: str, dtype: np.dtype) -> Stack:
        # wgmma transposes only 16-bit operands.
        order = stored.replace(k, "") + k if dtype.itemsize == 4 and stored != out else stored
        kept = tuple(runs[x] for x in order)
        return Stack(kept, dtype, order != stored, padding(kept, (runs["g"],), dtype, granule))

    stacks = stack(lhs, operand_dtype), stack(rhs, operand_dtype), stack(out, result_dtype)
    return Arrangement(False, *stacks, runs[m], runs["n"], runs[k], (runs["g"],))


def complete(problem: Arrangement, form: Form, config: GemmConfig | None) -> GemmConfig:
    """Completes `config`, or picks one. Raises an `Obstacle` if the kernel cannot run it."""
    config = config or _guess(problem, form)
    if not budget.is_persistent(config) or config.ping_pong or config.k_group_size > 1:
        raise Obstacle(
            "the ragged kernel needs tiles of 64 or more, with none of ping_pong, mma_sync,"
            " k_group_size and a split K"
        )
    if budget.accumulator_registers(config) > _MAX_ACCUMULATORS:
        raise Obstacle("the ragged kernel's tiles are at most 128 x 256 or 256 x 128")
    if most_blocks(problem, form, config) >= SIZE_LIMIT:
        raise Obstacle("it could have 2^31 tiles or more")
    return budget.with_stages(dataclasses.replace(config, direct_store=False, eviction_hint=False))


def most_blocks(problem: Arrangement, form: Form, config: GemmConfig) -> int:
    """Whatever the groups' sizes. Each group of rows may end in a block that is partly empty."""
    if form is Form.DEPTH:
        return budget.blocks(problem, config)
    columns = -(-problem.c.shape[-1] // (config.tile_n * config.cluster_n))
    return (problem.m.size // (config.tile_m * config.cluster_m) + problem.batch_size + 1) * columns


def _guess(problem: Arrangement, form: Form) -> GemmConfig:
    rows = problem.m.size // (1 if form is Form.DEPTH else problem.batch_size)
    tile_n = 256 if problem.n.size > 128 else 128
    if rows <= budget.WGMMA_ROWS // 2:
        return menu.tiling(budget.WGMMA_ROWS, tile_n)
    if rows >= _ROWS_FOR_PAIRS:
        return menu.tiling(128, tile_n, 2)
    return menu.tiling(128, tile_n, 1, 2 if problem.n.size % (2 * tile_n) == 0 else 1)
