"""The roles on Blackwell: one warp loads, one issues MMAs, and the consumer reads TMEM.

There are two accumulators, so that a tile's epilogue overlaps the next tile's MMAs. In a pair of
CTAs, the first issues the MMAs of both, and hears of both CTAs' loads and releases.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_gpumem._gemm.budget import TMEM_LANES
from jax_gpumem.pallas import _ring
from jax_gpumem.pallas._ring import Feed, Ring
from jax_gpumem.pallas._shared_memory import Ref
from jax_gpumem.pallas._tiling import CLUSTER_M, Tile, Tiling
from jax_gpumem.pallas._tmem import TmemTile

ACCUMULATORS = 2
_LOAD_WARP, _MMA_WARP = 0, 1


@dataclasses.dataclass(frozen=True)
class BlackwellRoles:
    tiling: Tiling
    ring: Ring
    tmem: Ref
    tmem_full: Ref
    tmem_empty: Ref

    @staticmethod
    def scratch(tiling: Tiling) -> tuple[Any, ...]:
        empty = plgpu.Barrier(num_barriers=tiling.stages, orders_tensor_core=True)
        shape = TMEM_LANES, ACCUMULATORS * tiling.config.tile_n
        tmem = plgpu.TMEM(shape, jnp.float32, collective=tiling.paired)
        tmem_full = plgpu.Barrier(num_barriers=ACCUMULATORS, orders_tensor_core=True)
        tmem_empty: Any = tmem_full
        if tiling.paired:
            tmem_empty = plgpu.ClusterBarrier(
                collective_axes=(CLUSTER_M,),
                num_barriers=ACCUMULATORS,
                orders_tensor_core=True,
                leader_tracked=True,
            )
        return _ring.ring_type(tiling, empty), tmem, tmem_full, tmem_empty

    @staticmethod
    def product_scratch(columns: int) -> tuple[Any, ...]:
        tmem = plgpu.TMEM((TMEM_LANES, columns), jnp.float32)
        return tmem, plgpu.Barrier(orders_tensor_core=True)

    def produce(self, each_tile: Callable[[Feed], None]) -> None:
        leads = lax.axis_index(CLUSTER_M) == 0

        @plgpu.warp_map
        def _(warp: jax.Array) -> None:
            @pl.when(warp == _LOAD_WARP)
            def _load() -> None:
                each_tile(functools.partial(_ring.fill, self.tiling, self.ring))
                _ring.wait_for_each(self.ring.empty)

            @pl.when((warp == _MMA_WARP) & leads)
            def _multiply() -> None:
                each_tile(lambda _a, _b, tile: self._issue_mmas(tile))
                _ring.wait_for_each(self.tmem_empty)

    def start_consuming(self) -> None:
        _ring.arrive_at_each(self.ring.empty)
        _ring.arrive_at_each(self.tmem_empty)

    @contextlib.contextmanager
    def main_loop(self, tile: Tile, first_row: jax.Array) -> Iterator[TmemTile]:
        turn, accumulator = self._accumulator(tile)
        plgpu.barrier_wait(self.tmem_full.at[turn])
        yield TmemTile(accumulator)
        plgpu.wait_load_tmem()
        plgpu.barrier_arrive(self.tmem_empty.at[turn])

    @staticmethod
    @contextlib.contextmanager
    def multiply(a: Ref, b: Ref, scratch: tuple[Ref, ...]) -> Iterator[TmemTile]:
        tmem, done = scratch
        plgpu.tcgen05_mma(tmem, a, b, done, accumulate=False)
        plgpu.barrier_wait(done)
        yield TmemTile(tmem)
        plgpu.wait_load_tmem()

    def _accumulator(self, tile: Tile) -> tuple[jax.Array, Ref]:
        turn, columns = lax.rem(tile.step, jnp.int32(ACCUMULATORS)), self.tiling.config.tile_n
        return turn, self.tmem.at[:, pl.ds(turn * columns, columns)]

    def _issue_mmas(self, tile: Tile) -> None:
        tiling, ring = self.tiling, self.ring
        pair = CLUSTER_M if tiling.paired else None
        turn, accumulator = self._accumulator(tile)
        plgpu.barrier_wait(self.tmem_empty.at[turn])

        @pl.loop(jnp.int32(0), tiling.blocks_of(tile))
        def _(k_block: jax.Array) -> None:
            stage = tiling.stage(tile, k_block)
            a, b = _ring.operands(tiling, ring, stage)
            plgpu.barrier_wait(ring.full.at[stage])
            # The tensor cores release the stage themselves, when they have read it.
            release = ring.empty.at[stage]
            plgpu.tcgen05_mma(
                accumulator, a, b, release, accumulate=k_block > 0, collective_axis=pair
            )

        plgpu.tcgen05_commit_arrive(self.tmem_full.at[turn], collective_axis=pair)
