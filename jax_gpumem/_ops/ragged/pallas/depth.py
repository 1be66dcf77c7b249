"""A product whose contracted axis is ragged, so that each tile sums over one group's rows.

TMA loads whole blocks of K, and a group's first and last may hold rows of other groups. Such an
*edge* signals a second barrier of its stage. The consumers wait there, clear those rows in both
operands, since zero times NaN is NaN, and then complete the stage's own barrier as TMA would have.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_gpumem._gemm.arrangement import SWIZZLE_ATOM
from jax_gpumem._gemm.budget import PANEL
from jax_gpumem._ops.ragged.pallas.groups import Group, GroupTiling, ceil_div, round_down
from jax_gpumem.pallas._blackwell import BlackwellRoles
from jax_gpumem.pallas._hopper import HopperRoles
from jax_gpumem.pallas._pipeline import Pipeline
from jax_gpumem.pallas._ring import LOADS_PER_STAGE, Ring
from jax_gpumem.pallas._shared_memory import Ref
from jax_gpumem.pallas._tiling import WARPGROUP, Tile, Tiling
from jax_gpumem.pallas._tmem import TmemTile

_EDGES = 2


@dataclasses.dataclass(frozen=True)
class _DepthTiling(GroupTiling):
    @property
    def full_barriers(self) -> int:
        return 2 * self.stages

    def blocks_of(self, tile: Tile) -> jax.Array:
        """An empty group takes one block of K, which is cleared whole and so gives zeros."""
        blocks = ceil_div(Group.of(tile).end - self._first_row(tile), self.tile_k)
        return lax.max(blocks, jnp.int32(1))

    def block_start(self, tile: Tile, k_block: jax.Array) -> jax.Array:
        """The first block goes last, since Blackwell's consumer is still storing at the start."""
        is_last = k_block + 1 == self.blocks_of(tile)
        return self._first_row(tile) + lax.select(is_last, jnp.int32(0), k_block + 1) * self.tile_k

    def load_barrier(self, tile: Tile, k_block: jax.Array, stage: jax.Array) -> jax.Array:
        return lax.select(_is_edge(self, tile, k_block), stage + self.stages, stage)

    def _first_row(self, tile: Tile) -> jax.Array:
        """TMA loads whole atoms, which are longer along K where K is contiguous."""
        step = self.tile_k if self.transpose_b else SWIZZLE_ATOM.rows
        return round_down(Group.of(tile).begin, step)


class _HopperRoles(HopperRoles):
    def _await_block(self, tile: Tile, k_block: jax.Array, stage: jax.Array) -> None:
        _clear_if_edge(self.tiling, self.ring, tile, k_block)
        super()._await_block(tile, k_block, stage)


class _BlackwellRoles(BlackwellRoles):
    @contextlib.contextmanager
    def main_loop(self, tile: Tile, first_row: jax.Array) -> Iterator[TmemTile]:
        blocks = self.tiling.blocks_of(tile)

        @pl.loop(lax.max(blocks - _EDGES, jnp.int32(0)), blocks)
        def _(k_block: jax.Array) -> None:
            _clear_if_edge(self.tiling, self.ring, tile, k_block)

        with super().main_loop(tile, first_row) as accumulator:
            yield accumulator


class DepthPipeline(Pipeline):
    """It cannot run on a pair of CTAs, where only the first would see an edge arrive."""

    _tiling_type = _DepthTiling
    _hopper_roles, _blackwell_roles = _HopperRoles, _BlackwellRoles


def _own_rows(tiling: Tiling, tile: Tile, k_block: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Where the group begins and ends, counted from the block's start."""
    group, start = Group.of(tile), tiling.block_start(tile, k_block)
    return group.begin - start, group.end - start


def _is_edge(tiling: Tiling, tile: Tile, k_block: jax.Array) -> jax.Array:
    begin, end = _own_rows(tiling, tile, k_block)
    return (begin > 0) | (end < tiling.tile_k)


def _clear_if_edge(tiling: Tiling, ring: Ring, tile: Tile, k_block: jax.Array) -> None:
    @pl.when(_is_edge(tiling, tile, k_block))
    def _() -> None:
        stage, own = tiling.stage(tile, k_block), _own_rows(tiling, tile, k_block)
        plgpu.barrier_wait(ring.full.at[stage + tiling.stages])
        _clear(ring.a.at[stage], int(not tiling.transpose_a), *own, tiling.consumers)
        _clear(ring.b.at[stage], int(tiling.transpose_b), *own, tiling.consumers)
        plgpu.commit_smem()
        for _ in range(LOADS_PER_STAGE // tiling.consumers):
            plgpu.barrier_arrive(ring.full.at[stage])


def _clear(block: Ref, k_axis: int, begin: jax.Array, end: jax.Array, consumers: int) -> None:
    """Zeroes what lies outside [begin, end) along K. The consumers take panels in turn."""
    consumer, panels = lax.axis_index(WARPGROUP), block.shape[1 - k_axis] // PANEL

    @pl.loop(jnp.int32(0), ceil_div(panels - consumer, consumers))
    def _(turn: jax.Array) -> None:
        across = pl.ds((turn * consumers + consumer) * PANEL, PANEL)
        panel = block.at[across] if k_axis else block.at[:, across]
        k = plgpu.layout_cast(
            lax.broadcasted_iota(jnp.int32, panel.shape, k_axis), plgpu.Layout.WGMMA
        )
        values = panel[...]
        panel[...] = lax.select((k >= begin) & (k < end), values, jnp.zeros_like(values))
