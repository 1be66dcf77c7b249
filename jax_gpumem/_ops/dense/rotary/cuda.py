"""The host's side of ffi/kernels/gemm/rotary_epilogue.cuh."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_gpumem._cuda.entry_point import Argument, braced, pointer, u32
from jax_gpumem._gemm.cuda import fused
from jax_gpumem._gemm.cuda.kernel import C, Members, Part
from jax_gpumem._gemm.cuda.scalar_code import function_source
from jax_gpumem._gemm.cuda.with_tma import HopperGemm
from jax_gpumem._ops.dense.rotary.primitive import Rotation

# Four lanes share a row, and each takes four pairs at a time. A tile holds whole heads.
HEAD_SIZES = 32, 64, 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class RotaryGemm(HopperGemm):
    """It takes `a`, `b`, and what `packed` makes of each section's tables."""

    rotation: Rotation
    tables: Sequence[jax.ShapeDtypeStruct]

    @property
    def name(self) -> str:
        return f"{super().name}_rotary"

    def packed(self, tables: Sequence[jax.Array]) -> list[jax.Array]:
        """They are ordered so that each load of a warp reads 512 bytes in a row."""

        def by_lane(table: jax.Array) -> jax.Array:
            unsigned = jnp.dtype(f"u{table.dtype.itemsize}")
            bits = table.view(unsigned).astype(jnp.uint32)
            # The four lanes take two columns each in turn, which are one pair or parts of two.
            run = 1 if self.rotation.is_interleaved else 2
            turns = bits.reshape(len(table), -1, 4 // run, 4, run)
            return lax.transpose(turns, (1, 0, 3, 2, 4)).reshape(-1, len(table), 16)

        return [jnp.stack([*map(by_lane, own)], 1) for _, own in self.rotation.by_section(tables)]

    @property
    def _epilogue(self) -> Part:
        return Part("gemm/rotary_epilogue.cuh", "RotaryEpilogue<Config>")

    @property
    def _input_count(self) -> int:
        return C + len(self.rotation.sections)

    @property
    def _held_chunks(self) -> int:
        return 0  # The tables need those registers.

    def _members(self) -> Members:
        rotation = self.rotation
        function = function_source(rotation.expression, jnp.dtype(jnp.float32))
        return super()._members() | {
            "kHeadSize": rotation.head_size,
            "kInterleaved": rotation.is_interleaved,
            "kSections": len(rotation.sections),
            "kTables": len(self.tables) // len(rotation.sections),
            "Rotation": Part(fused.HEADER, function.removesuffix(";\n")),
        }

    def _destination(self, by_tma: bool, by_threads: bool = False) -> Argument:
        sections = (
            braced(
                pointer("const u32", f"tables{i}", C + i),
                u32(f"period{i}", own[0].shape[0]),
                u32(f"first_column{i}", columns.start),
                u32(f"end_column{i}", columns.stop),
            )
            for i, (columns, own) in enumerate(self.rotation.by_section(self.tables))
        )
        return braced(super()._destination(by_tma, by_threads), braced(*sections))
