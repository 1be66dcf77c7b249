"""The roles on Hopper: one warp loads, and each consumer multiplies its own rows with wgmma."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_gpumem.pallas import _ring
from jax_gpumem.pallas._ring import Feed, Ring
from jax_gpumem.pallas._shared_memory import Ref
from jax_gpumem.pallas._tiling import CLUSTER_M, CLUSTER_N, Tile, Tiling

# Two consumers need more than an even share of the 64K registers: (2 * 232 + 40) * 128.
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 232, 40


@dataclasses.dataclass(frozen=True)
class HopperRoles:
    tiling: Tiling
    ring: Ring

    @staticmethod
    def scratch(tiling: Tiling) -> tuple[Any, ...]:
        # A stage is empty once every CTA that its loads reach has finished with it.
        empty = plgpu.ClusterBarrier(
            collective_axes=(CLUSTER_M, CLUSTER_N),
            num_arrivals=tiling.consumers,
            num_barriers=tiling.stages,
        )
        return (_ring.ring_type(tiling, empty),)

    @staticmethod
    def product_scratch(columns: int) -> tuple[Any, ...]:
        return ()

    def produce(self, each_tile: Callable[[Feed], None]) -> None:
        if self.tiling.consumers > 1:
            plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")

        @plgpu.warp_map
        def _(warp: jax.Array) -> None:
            @pl.when(warp == 0)
            def _load() -> None:
                each_tile(functools.partial(_ring.fill, self.tiling, self.ring))
                _ring.wait_for_each(self.ring.empty)

    def start_consuming(self) -> None:
        if self.tiling.consumers > 1:
            plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        _ring.arrive_at_each(self.ring.empty)

    @contextlib.contextmanager
    def main_loop(self, tile: Tile, first_row: jax.Array) -> Iterator[jax.Array]:
        tiling, ring = self.tiling, self.ring
        rows = pl.ds(first_row, tiling.consumer_rows)

        def accumulate(accumulator: Ref) -> jax.Array:
            def step(k_block: jax.Array, previous: jax.Array) -> jax.Array:
                stage = tiling.stage(tile, k_block)
                self._await_block(tile, k_block, stage)
                plgpu.wgmma(accumulator, *_ring.operands(tiling, ring, stage, rows))
                # This block stays in flight, so it is the one before that can be released.
                plgpu.wgmma_wait(1)
                plgpu.barrier_arrive(ring.empty.at[previous], predicate=k_block > 0)
                return stage

            zero = jnp.int32(0)
            last = jax.lax.fori_loop(zero, tiling.blocks_of(tile), step, zero)
            value = accumulator[...]
            plgpu.barrier_arrive(ring.empty.at[last])
            return value

        shape = tiling.consumer_rows, tiling.config.tile_n
        yield pl.run_scoped(accumulate, plgpu.ACC(shape, jnp.float32))

    @staticmethod
    @contextlib.contextmanager
    def multiply(a: Ref, b: Ref, scratch: tuple[Ref, ...]) -> Iterator[jax.Array]:
        def accumulate(accumulator: Ref) -> jax.Array:
            plgpu.wgmma(accumulator, a, b)
            return accumulator[...]

        yield pl.run_scoped(accumulate, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))

    def _await_block(self, tile: Tile, k_block: jax.Array, stage: jax.Array) -> None:
        plgpu.barrier_wait(self.ring.full.at[stage])
