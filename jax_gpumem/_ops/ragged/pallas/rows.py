"""A product whose rows are ragged. A tile multiplies whatever it loads, and stores only its group.

No row of a product depends on another, so a neighbour's NaN stays in rows that are dropped.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_gpumem._gemm.arrangement import SWIZZLE_ATOM
from jax_gpumem._ops.dense.pallas.gemm import Output
from jax_gpumem._ops.ragged.pallas.groups import Group, GroupTiling
from jax_gpumem.pallas._pipeline import Pipeline
from jax_gpumem.pallas._shared_memory import Chunk, Ref, stage_chunk, swizzled_by
from jax_gpumem.pallas._tiling import Tile, Tiling


@dataclasses.dataclass(frozen=True)
class _RowsTiling(GroupTiling):
    def blocks_of(self, tile: Tile) -> jax.Array:
        """Rows in no group need no product, but take one block to keep the warps' roles in step."""
        return lax.select(Group.of(tile).is_rest == 1, jnp.int32(1), jnp.int32(self.k_blocks))


class RowsPipeline(Pipeline):
    _tiling_type = _RowsTiling


class RowsOutput(Output):
    def row_step(self, tiling: Tiling) -> int:
        return SWIZZLE_ATOM.rows

    def staging(self, pipeline: Pipeline, dtype: np.dtype) -> Any:
        return swizzled_by(SWIZZLE_ATOM.row_bytes, pipeline.staging(dtype).shape, dtype, rows=1)

    def limits(self, tile: Tile, out: Ref) -> Sequence[int | jax.Array]:
        return Group.of(tile).end, out.shape[1]

    def product(self, tile: Tile, accumulated: jax.Array) -> jax.Array:
        is_rest = lax.broadcast(Group.of(tile).is_rest, accumulated.shape) == 1
        return lax.select(is_rest, jnp.zeros_like(accumulated), accumulated)

    def store(
        self, tile: Tile, out: Ref, value: jax.Array, chunk: Chunk, staging: Ref, turn: int
    ) -> None:
        """A tensor map's box is fixed, so part of a chunk goes as eights and then single rows."""
        group, (rows, columns) = Group.of(tile), chunk.window
        buffer = stage_chunk(value, staging, turn)
        first = lax.max(group.begin - rows.start, jnp.int32(0))
        end = lax.min(group.end - rows.start, jnp.int32(rows.size))

        def copy_boxes(first: jax.Array, height: int) -> jax.Array:
            boxes = lax.div(end - first, jnp.int32(height))

            @pl.loop(jnp.int32(0), boxes)
            def _(box: jax.Array) -> None:
                top = first + box * height
                target = out.at[pl.ds(rows.start + top, height), columns]
                plgpu.copy_smem_to_gmem(buffer.at[pl.ds(top, height)], target)

            return first + boxes * height

        for height in (rows.size, 8, 1):
            first = copy_boxes(first, height)
