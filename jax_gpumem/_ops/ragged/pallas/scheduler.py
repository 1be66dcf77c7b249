"""Deals the tiles of a ragged product to a persistent grid. A cluster never spans two groups."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_gpumem._gemm.arrangement import SWIZZLE_ATOM, Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._ops.ragged.forms import Form, group_bounds, unfused
from jax_gpumem._ops.ragged.pallas.groups import Group, ceil_div, round_down
from jax_gpumem._ops.ragged.planner import RaggedArrangement
from jax_gpumem.pallas._scheduler import corner, count_blocks
from jax_gpumem.pallas._shared_memory import Ref
from jax_gpumem.pallas._tiling import GRID, Tile, Tiling


def most_blocks(problem: RaggedArrangement, config: GemmConfig) -> int:
    """The most blocks that any group sizes can give. A block is a cluster's tiles."""
    rows, columns = count_blocks(config, problem.m.size, problem.n.size)
    if problem.form is Form.DEPTH:
        return problem.batch_size * rows * columns
    # A group adds less than a block at its end, and less than an atom at its start.
    return (rows + 2 * (problem.batch_size + 1)) * columns


def row_tables(problem: Arrangement, config: GemmConfig, sizes: jax.Array) -> list[jax.Array]:
    """Where each group starts, in rows and in rows of blocks. The remaining rows are one more."""
    bounds = jnp.append(group_bounds(sizes, problem.m.size), jnp.int32(problem.m.size))
    begins, ends = bounds[:-1], bounds[1:]
    blocks = ceil_div(ends - _first_row(begins), config.tile_m * config.cluster_m)
    return [bounds, unfused(lax.cumsum, jnp.pad(jnp.where(ends > begins, blocks, 0), (1, 0)))]


def for_each_tile_of_rows(
    problem: Arrangement,
    tiling: Tiling,
    body: Callable[[Tile], None],
    bounds: Ref,
    first_blocks: Ref,
) -> None:
    config, groups = tiling.config, problem.batch_size
    dense_rows, columns = count_blocks(config, problem.m.size, problem.n.size)
    rows = first_blocks[groups + 1]
    # With any other band, `planar_snake` may divide by zero in the case that it then discards.
    band = 1 << min(config.band, dense_rows + groups).bit_length() - 1

    def tile_at(block: jax.Array, step: jax.Array, first_stage: jax.Array) -> Tile:
        row, column = plgpu.planar_snake(block, (rows, columns), 0, band)
        index = _last_at_most(first_blocks, groups + 1, row)
        matrix, is_rest = lax.min(index, jnp.int32(groups - 1)), jnp.int32(index == groups)
        group = Group(matrix, bounds[index], bounds[index + 1], is_rest, first_stage)
        m, n = corner(config, row - first_blocks[index], column)
        return Tile(_first_row(group.begin) + m, n, step, group)

    _deal(tiling, rows * columns, tile_at, body)


def for_each_tile_of_depth(
    problem: Arrangement, tiling: Tiling, body: Callable[[Tile], None], bounds: Ref
) -> None:
    config = tiling.config
    rows, columns = count_blocks(config, problem.m.size, problem.n.size)

    def tile_at(block: jax.Array, step: jax.Array, first_stage: jax.Array) -> Tile:
        index, block = (f(block, jnp.int32(rows * columns)) for f in (lax.div, lax.rem))
        row, column = plgpu.planar_snake(block, (rows, columns), 0, min(config.band, rows))
        group = Group(index, bounds[index], bounds[index + 1], jnp.int32(0), first_stage)
        return Tile(*corner(config, row, column), step, group)

    _deal(tiling, jnp.int32(problem.batch_size * rows * columns), tile_at, body)


def _deal(
    tiling: Tiling, blocks: jax.Array, tile_at: Callable[..., Tile], body: Callable[[Tile], None]
) -> None:
    cluster, clusters = lax.axis_index(GRID), lax.axis_size(GRID)

    def visit(step: jax.Array, first_stage: jax.Array) -> jax.Array:
        tile = tile_at(step * clusters + cluster, step, first_stage)
        body(tile)
        return tiling.stage(tile, tiling.blocks_of(tile))

    lax.fori_loop(jnp.int32(0), ceil_div(blocks - cluster, clusters), visit, jnp.int32(0))


def _last_at_most(table: Ref, length: int, value: jax.Array) -> jax.Array:
    """A binary search. Empty groups repeat an entry, and the last of those is the one with rows."""

    def halve(_: jax.Array, span: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = span
        middle = low + ((high - low) >> 1)
        reached = table[middle] <= value
        return lax.select(reached, middle, low), lax.select(reached, high, middle)

    steps, whole = jnp.int32((length - 1).bit_length()), (jnp.int32(0), jnp.int32(length))
    return lax.fori_loop(jnp.int32(0), steps, halve, whole)[0]


def _first_row(begin: jax.Array) -> jax.Array:
    """The first row of a group's first tile. It is rounded down, since TMA loads whole atoms."""
    return round_down(begin, SWIZZLE_ATOM.rows)
