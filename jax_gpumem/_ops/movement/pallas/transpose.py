"""The Pallas kernel of `transpose`. Each CTA loads one tile by TMA, and stores it elsewhere."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_gpumem._gemm.arrangement import SWIZZLE_ATOM
from jax_gpumem.pallas._shared_memory import Ref, swizzled_by
from jax_gpumem.pallas._target import apply_options
from jax_gpumem.pallas._tiling import GRID

_MIN_SWIZZLE_BYTES = 32
# The side of a tile that is transposed, for each size of element.
_SIDES = {1: 128, 2: 128, 4: 64}
# These size a tile whose rows stay whole.
_TILE_BYTES, _MAX_ROW_BYTES = 16384, 512


@dataclasses.dataclass(frozen=True)
class Transposition:
    """A permutation of two or more axes, of unsigned integers of up to 4 bytes."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    dtype: np.dtype

    @property
    def keeps_rows(self) -> bool:
        return self.axes[-1] == len(self.shape) - 1

    @property
    def row_axis(self) -> int:
        """A tile spans this axis of the source, and the last."""
        return int(np.argmax(self.shape[:-1])) if self.keeps_rows else self.axes[-1]

    @property
    def padded_shape(self) -> tuple[int, ...]:
        """The shape, padded to whole swizzle atoms in both the source and the result."""
        width = _MIN_SWIZZLE_BYTES // self.dtype.itemsize
        steps = [1] * len(self.shape)
        steps[self.row_axis], steps[-1] = SWIZZLE_ATOM.rows if self.keeps_rows else width, width
        return tuple(size + -size % step for size, step in zip(self.shape, steps, strict=True))

    @functools.partial(jax.jit, static_argnums=0)
    def __call__(self, x: jax.Array) -> jax.Array:
        padding = [
            (0, wanted - size) for size, wanted in zip(x.shape, self.padded_shape, strict=True)
        ]
        out = self._run(jnp.pad(x, padding))
        return lax.slice(out, (0,) * out.ndim, [self.shape[axis] for axis in self.axes])

    def _run(self, x: jax.Array) -> jax.Array:
        rows, columns = self._tile()
        tile = [1] * x.ndim
        tile[self.row_axis], tile[-1] = rows, columns
        counts = [pl.cdiv(size, step) for size, step in zip(x.shape, tile, strict=True)]

        def gpumem_pallas_transpose(x: Ref, out: Ref, buffers: list[Ref], landed: Ref) -> None:
            place = _unravel(lax.axis_index(GRID), counts)
            window = [i if n == 1 else pl.ds(i * n, n) for i, n in zip(place, tile, strict=True)]
            plgpu.copy_gmem_to_smem(x.at[*window], buffers[0], landed)
            plgpu.barrier_wait(landed)
            if not self.keeps_rows:
                _transpose_tile(*buffers)
            plgpu.copy_smem_to_gmem(buffers[-1], out.at[*(window[axis] for axis in self.axes)])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        buffers = [self._buffer(rows, columns, x.shape[-1])]
        if not self.keeps_rows:
            buffers.append(self._buffer(columns, rows, x.shape[self.row_axis]))
        kernel = plgpu.kernel(
            gpumem_pallas_transpose,
            out_type=jax.ShapeDtypeStruct([x.shape[axis] for axis in self.axes], x.dtype),
            scratch_types=[buffers, plgpu.Barrier()],
            grid=(math.prod(counts),),
            grid_names=(GRID,),
        )
        return apply_options(kernel)(x)

    def _tile(self) -> tuple[int, int]:
        itemsize = self.dtype.itemsize
        if not self.keeps_rows:
            return _SIDES[itemsize], _SIDES[itemsize]
        row_bytes = min(pl.next_power_of_2(self.padded_shape[-1] * itemsize), _MAX_ROW_BYTES)
        return _TILE_BYTES // row_bytes, row_bytes // itemsize

    def _buffer(self, rows: int, columns: int, array_columns: int) -> Any:
        """A shared-memory tile, with the widest swizzle that the array's rows allow."""
        swizzle = math.gcd(array_columns * self.dtype.itemsize, SWIZZLE_ATOM.row_bytes)
        return swizzled_by(swizzle, (rows, columns), self.dtype)


def _transpose_tile(source: Ref, destination: Ref) -> None:
    tile = plgpu.load(source, layout=plgpu.Layout.WGMMA)
    # Lanes can exchange no less than 16 bits.
    wide = tile.astype(jnp.promote_types(tile.dtype, jnp.uint16))
    destination.T[...] = plgpu.layout_cast(wide, plgpu.Layout.WGMMA_TRANSPOSED).astype(tile.dtype)
    plgpu.commit_smem()


def _unravel(number: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    indices: list[jax.Array] = []
    for size in map(jnp.int32, reversed(sizes)):
        number, indices = lax.div(number, size), [lax.rem(number, size), *indices]
    return indices
