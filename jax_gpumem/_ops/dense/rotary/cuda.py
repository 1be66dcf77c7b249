"""The host's side of ffi/kernels/gemm/rotary_epilogue.cuh and ffi/kernels/rows/rotate.cuh."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_gpumem._card import Card
from jax_gpumem._cuda.buffer_kernel import ceil_div
from jax_gpumem._cuda.entry_point import Argument, EntryPoint, braced, pointer, u32
from jax_gpumem._cuda.type_names import DTYPE_NAMES
from jax_gpumem._gemm.cuda import fused
from jax_gpumem._gemm.cuda.kernel import C, Members, Part
from jax_gpumem._gemm.cuda.scalar_code import function_source
from jax_gpumem._gemm.cuda.with_tma import HopperGemm
from jax_gpumem._ops.dense.rotary.rotation import Rotation

# Four lanes share a row, and each takes four pairs at a time. A tile holds whole heads.
HEAD_SIZES = 32, 64, 128
_WARPS = 4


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
            # The four lanes take two columns each in turn, which are one pair or parts of two.
            run = 1 if self.rotation.is_interleaved else 2
            turns = _bits(table).reshape(len(table), -1, 4 // run, 4, run)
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
        function = function_source(self.rotation.expression, jnp.dtype(jnp.float32))
        rotation = Part(fused.HEADER, function.removesuffix(";\n"))
        return {**super()._members(), **_constants(self.rotation), "Rotation": rotation}

    def _destination(self, by_tma: bool, by_threads: bool = False) -> Argument:
        sections = _sections(self.rotation, self.tables, first_buffer=C)
        return braced(super()._destination(by_tma, by_threads), sections)


@dataclasses.dataclass(frozen=True)
class RotateKernel:
    rotation: Rotation
    rows: int
    tables: Sequence[jax.ShapeDtypeStruct]
    card: Card

    def __call__(self, features: jax.Array, *tables: jax.Array) -> list[jax.Array]:
        stacked = [jnp.stack([*map(_bits, own)], 1) for _, own in self.rotation.by_section(tables)]
        launch = self.entry_point().launch(self.card.arch, grid=(ceil_div(self.rows, _WARPS), 1, 1))
        like = jax.ShapeDtypeStruct(features.shape, features.dtype)
        (rotated,) = launch([features, *stacked], [like], aliases={0: 0})
        return self.rotation.cut(rotated)

    def entry_point(self) -> EntryPoint:
        rotation, dtype = self.rotation, self.rotation.dtypes[0]
        constants = _constants(rotation) | {"kType": f"Dtype::{DTYPE_NAMES[dtype.name]}"}
        members = (f"static constexpr auto {name} = {x};\n" for name, x in constants.items())
        function = function_source(rotation.expression, dtype)
        config = f"struct Config {{\n{''.join(members)}using Rotation = {function}}};\n"
        return EntryPoint(
            name="gpumem_rotate",
            headers=["rows/rotate.cuh", fused.HEADER],
            definitions=f"{config}using Kernel = Rotate<Config>;\n",
            arguments=[
                pointer("void", "features", 1 + len(rotation.sections)),
                u32("rows", self.rows),
                u32("columns", rotation.columns),
                _sections(rotation, self.tables, first_buffer=1),
            ],
            threads=32 * _WARPS,
            min_blocks=4,
        )


def _bits(table: jax.Array) -> jax.Array:
    return table.view(jnp.dtype(f"u{table.dtype.itemsize}")).astype(jnp.uint32)


def _constants(rotation: Rotation) -> dict[str, str]:
    return {
        "kHeadSize": f"{rotation.head_size}U",
        "kInterleaved": str(rotation.is_interleaved).lower(),
        "kSections": f"{len(rotation.sections)}U",
        "kTables": f"{rotation.table_count}U",
    }


def _sections(
    rotation: Rotation, tables: Sequence[jax.ShapeDtypeStruct], first_buffer: int
) -> Argument:
    sections = (
        braced(
            pointer("const u32", f"tables{i}", first_buffer + i),
            u32(f"period{i}", own[0].shape[0]),
            u32(f"first_column{i}", columns.start),
            u32(f"end_column{i}", columns.stop),
        )
        for i, (columns, own) in enumerate(rotation.by_section(tables))
    )
    return braced(*sections)
