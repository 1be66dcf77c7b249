"""The host's side of ffi/kernels/gemm/rotary_epilogue.cuh and ffi/kernels/rows/rotate.cuh."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gpumem._card import Card
from jax_gpumem._cuda.buffer_kernel import ceil_div
from jax_gpumem._cuda.entry_point import Argument, EntryPoint, braced, pointer, u32
from jax_gpumem._cuda.type_names import DTYPE_NAMES
from jax_gpumem._epilogue.reductions import Reduction
from jax_gpumem._gemm.budget import CHUNK_ROWS
from jax_gpumem._gemm.cuda import arguments, fused
from jax_gpumem._gemm.cuda.kernel import C, Members, Part
from jax_gpumem._gemm.cuda.scalar_code import function_source
from jax_gpumem._gemm.cuda.with_tma import HopperGemm
from jax_gpumem._ops.dense.rotary.rotation import Rotation

_WARPS = 4
_FLOAT32 = np.dtype(np.float32)
_NULL = Argument("nullptr", {})


@dataclasses.dataclass(frozen=True, kw_only=True)
class RotaryGemm(HopperGemm):
    """It takes `a`, `b`, and what `packed` makes of the tables."""

    rotation: Rotation
    tables: Sequence[jax.ShapeDtypeStruct]

    @property
    def name(self) -> str:
        return f"{super().name}_{'normed' if self.rotation.formula.sums else 'rotary'}"

    def packed(self, tables: Sequence[jax.Array]) -> list[jax.Array]:
        """They are ordered so that each load of a warp reads 512 bytes in a row."""

        def by_lane(table: jax.Array) -> jax.Array:
            # The four lanes take two columns each in turn, which are one pair or parts of two.
            run = 1 if self.rotation.formula.is_interleaved else 2
            turns = _bits(table).reshape(len(table), -1, 4 // run, 4, run)
            return lax.transpose(turns, (1, 0, 3, 2, 4)).reshape(-1, len(table), 16)

        return [jnp.stack([*map(by_lane, x)], 1) for x in _buffers(self.rotation, tables)]

    @property
    def _epilogue(self) -> Part:
        return Part("gemm/rotary_epilogue.cuh", "RotaryEpilogue<Config>")

    @property
    def _input_count(self) -> int:
        return C + len(_buffers(self.rotation, self.tables))

    @property
    def _results(self) -> list[jax.ShapeDtypeStruct]:
        return [self.result, *_further_results(self.rotation, self.result.shape[0])]

    def _members(self) -> Members:
        functions = _functions(self.rotation, _FLOAT32).items()
        parts = {name: Part(fused.HEADER, x) for name, x in functions}
        return {**super()._members(), **_constants(self.rotation), **parts}

    def _destination(self, by_tma: bool, by_threads: bool = False) -> Argument:
        c, kept = super()._destination(by_tma, by_threads), _NULL
        if self.rotation.kept:
            where = self._input_count + 1, self.problem, self.problem.c, CHUNK_ROWS
            kept = arguments.tensor_map("kept", *where, multiplied=False)._replace(
                expression="&kept"
            )
        return braced(c, kept, _sections(self.rotation, self.tables, first_buffer=C))


@dataclasses.dataclass(frozen=True)
class RotateKernel:
    rotation: Rotation
    rows: int
    tables: Sequence[jax.ShapeDtypeStruct]
    card: Card

    def __call__(self, features: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        rotation = self.rotation
        stacked = [jnp.stack([*map(_bits, x)], 1) for x in _buffers(rotation, rest)]
        inputs = [features, *stacked, *(rest[-1:] if rotation.kept == "read" else ())]
        launch = self.entry_point().launch(self.card.arch, grid=(ceil_div(self.rows, _WARPS), 1, 1))
        like = jax.ShapeDtypeStruct(features.shape, features.dtype)
        results = [like, *_further_results(rotation, self.rows)]
        rotated, *further = launch(inputs, results, aliases={0: 0})
        return [*rotation.cut(rotated), *(x.sum(0) if rotation.totals else x for x in further)]

    def entry_point(self) -> EntryPoint:
        rotation, dtype = self.rotation, self.rotation.formula.dtypes[0]
        constants = _constants(rotation) | {"kType": f"Dtype::{DTYPE_NAMES[dtype.name]}"}
        members = [f"static constexpr auto {name} = {x};\n" for name, x in constants.items()]
        members += (f"using {name} = {x};\n" for name, x in _functions(rotation, dtype).items())
        config = f"struct Config {{\n{''.join(members)}}};\n"
        result = 1 + len(_buffers(rotation, self.tables)) + (rotation.kept == "read")
        kept = result - 1 if rotation.kept == "read" else result + 1
        arrays = braced(
            pointer("void", "features", result),
            pointer("void", "kept", kept) if rotation.kept else _NULL,
            pointer("float", "totals", result + 1) if rotation.totals else _NULL,
            u32("rows", self.rows),
            u32("columns", rotation.columns),
        )
        name = "gpumem_norm_heads" if rotation.formula.sums else "gpumem_rotate"
        return EntryPoint(
            name=name + "_gradient" * (rotation.kept == "read"),
            headers=["rows/rotate.cuh", fused.HEADER],
            definitions=f"{config}using Kernel = Rotate<Config>;\n",
            arguments=[arrays, _sections(rotation, self.tables, first_buffer=1)],
            threads=32 * _WARPS,
            min_blocks=3 if rotation.kept == "read" else 4,
        )


def _bits(table: jax.Array) -> jax.Array:
    return table.view(jnp.dtype(f"u{table.dtype.itemsize}")).astype(jnp.uint32)


def _buffers[T](rotation: Rotation, tables: Sequence[T]) -> list[Sequence[T]]:
    """For each section, the tables with many rows, and those with one, unless there are none."""
    varying = rotation.formula.tables - rotation.formula.vectors
    each = (x for _, own in rotation.by_section(tables) for x in (own[:varying], own[varying:]))
    return [x for x in each if x]


def _further_results(rotation: Rotation, rows: int) -> list[jax.ShapeDtypeStruct]:
    """Totals are written for each token, and XLA adds those."""
    if rotation.kept == "written":
        return [jax.ShapeDtypeStruct((rows, rotation.kept_columns), rotation.formula.dtypes[0])]
    shape = rows, len(rotation.sections) * rotation.totals, rotation.formula.head_size // 2
    return [jax.ShapeDtypeStruct(shape, _FLOAT32)] if rotation.totals else []


def _constants(rotation: Rotation) -> dict[str, str]:
    formula = rotation.formula
    counts = {
        "kHeadSize": formula.head_size,
        "kSections": len(rotation.sections),
        "kTables": formula.tables,
        "kVectors": formula.vectors,
        "kSums": formula.sums,
        "kTotals": rotation.totals,
    }
    flags = {
        "kInterleaved": formula.is_interleaved,
        "kReadsKept": rotation.kept == "read",
        "kWritesKept": rotation.kept == "written",
    }
    return {x: f"{n}U" for x, n in counts.items()} | {x: str(y).lower() for x, y in flags.items()}


def _functions(rotation: Rotation, stored_as: np.dtype) -> dict[str, str]:
    formula, totals = rotation.formula, [Reduction("sum", ())] * rotation.totals
    found = {"Rotation": function_source(formula.expression, stored_as, totals)}
    if formula.terms:
        found["Terms"] = function_source(formula.terms, _FLOAT32)
    return {
        name: x.replace("Function", f"{name}Of", 1).removesuffix(";\n") for name, x in found.items()
    }


def _sections(
    rotation: Rotation, tables: Sequence[jax.ShapeDtypeStruct], first_buffer: int
) -> Argument:
    buffers = iter(range(first_buffer, first_buffer + len(_buffers(rotation, tables))))
    formula = rotation.formula

    def entries(name: str, count: int) -> Argument:
        return pointer("const u32", name, next(buffers)) if count else _NULL

    sections = (
        braced(
            entries(f"tables{i}", formula.tables - formula.vectors),
            entries(f"vectors{i}", formula.vectors),
            u32(f"period{i}", own[0].shape[0]),
            u32(f"first_column{i}", columns.start),
            u32(f"end_column{i}", columns.stop),
        )
        for i, (columns, own) in enumerate(rotation.by_section(tables))
    )
    return braced(*sections)
