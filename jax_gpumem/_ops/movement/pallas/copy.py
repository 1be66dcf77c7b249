"""The Pallas kernel of `copy`. Each CTA takes one piece through shared memory, by bulk copies."""

import contextlib

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_gpumem.pallas._shared_memory import Ref
from jax_gpumem.pallas._target import apply_options
from jax_gpumem.pallas._tiling import GRID

_PIECE_BYTES = 16384
# Each of a warpgroup's threads expects an equal share of a copy's bytes.
_BULK_BYTES = 128
_IN_BOUNDS = plgpu.OOBFillMode.PROMISE_IN_BOUNDS


@jax.jit
def copy(x: jax.Array) -> jax.Array:
    """Copies a vector of any length."""
    piece = _PIECE_BYTES // x.dtype.itemsize
    whole_pieces, rest = divmod(x.size, piece)
    odd = rest % (_BULK_BYTES // x.dtype.itemsize)
    huge = x.size >= 2**31

    def gpumem_pallas_copy(x: Ref, out: Ref, buffer: Ref, landed: Ref) -> None:
        index = lax.axis_index(GRID).astype(jnp.int64 if huge else jnp.int32)

        def move(count: int) -> None:
            window, held = pl.ds(index * piece, count), buffer.at[:count]
            plgpu.copy_gmem_to_smem(x.at[window], held, landed, oob_mode=_IN_BOUNDS)
            plgpu.barrier_wait(landed)
            plgpu.copy_smem_to_gmem(held, out.at[window])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        if whole_pieces:
            pl.when(index < whole_pieces)(lambda: move(piece))

        @pl.when(index == whole_pieces)
        def _() -> None:
            if rest > odd:
                move(rest - odd)

            @pl.loop(x.size - odd, x.size)
            def _(i: jax.Array) -> None:
                out[i] = x[i]

    kernel = plgpu.kernel(
        gpumem_pallas_copy,
        out_type=jax.ShapeDtypeStruct(x.shape, x.dtype),
        scratch_types=[plgpu.SMEM((piece,), x.dtype), plgpu.Barrier()],
        grid=(pl.cdiv(x.size, piece),),
        grid_names=(GRID,),
        # Only this lowering keeps all 64 bits of an offset.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    with jax.enable_x64(True) if huge else contextlib.nullcontext():
        return apply_options(kernel)(x)
