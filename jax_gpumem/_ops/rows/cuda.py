"""The kernel of ffi/kernels/rows/row_kernel.cuh."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax.core import ShapedArray

from jax_gpumem._card import Card
from jax_gpumem._cuda import compiler
from jax_gpumem._cuda.buffer_kernel import ceil_div
from jax_gpumem._cuda.entry_point import EntryPoint, braced, pointer, u32
from jax_gpumem._cuda.type_names import DTYPE_NAMES
from jax_gpumem._gemm.cuda.scalar_code import function_source
from jax_gpumem._ops.rows.formula import Formula, Role
from jax_gpumem._ops.rows.tiling import Tiling

_FLOAT32 = np.dtype(np.float32)


@dataclasses.dataclass(frozen=True)
class RowKernel:
    formula: Formula
    operands: Sequence[ShapedArray]
    tiling: Tiling
    card: Card

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        entry, shape = self.entry_point(), self.operands[0].shape
        ctas = min(self._resident_ctas(entry), ceil_div(self._rows, self._rows_at_once))
        types = [jax.ShapeDtypeStruct(role.among(shape), dtype) for role, dtype in self._forms]
        if count := self._column_sums:
            types[-count:] = [jax.ShapeDtypeStruct((ctas, count, shape[-1]), _FLOAT32)]
        results = entry.launch(self.card.arch, grid=(ctas, 1, 1))(operands, types)
        if count:
            results[-1:] = results[-1].sum(0)
        return [x.astype(y) for x, y in zip(results, self.formula.result_dtypes, strict=True)]

    def entry_point(self) -> EntryPoint:
        count, written = len(self.operands), len(self._forms) - max(self._column_sums - 1, 0)
        operands = (pointer("const void", f"operand{i}", i) for i in range(count))
        results = (pointer("void", f"result{i}", count + i) for i in range(written))
        return EntryPoint(
            name="gpumem_rows",
            headers=["rows/row_kernel.cuh"],
            definitions=f"using namespace rows;\nstruct Config {{\n{self._members()}}};\n"
            "using Kernel = RowKernel<Config>;\n",
            arguments=[braced(braced(*operands), braced(*results)), u32("count", self._rows)],
            threads=self.tiling.threads,
            min_blocks=1,
        )

    @property
    def _rows(self) -> int:
        return math.prod(self.operands[0].shape[:-1])

    @property
    def _rows_at_once(self) -> int:
        return self.tiling.threads // self.tiling.lanes

    @property
    def _column_sums(self) -> int:
        return self.formula.results.count(Role.PER_COLUMN)

    @property
    def _forms(self) -> list[tuple[Role, np.dtype]]:
        """The kernel's results, of which only the matrices are narrower than float32."""
        pairs = zip(self.formula.results, self.formula.result_dtypes, strict=True)
        return [(role, dtype if role is Role.MATRIX else _FLOAT32) for role, dtype in pairs]

    def _resident_ctas(self, entry: EntryPoint) -> int:
        """The launcher could find this, but the size of the column sums' parts depends on it."""
        (usage,) = compiler.compile_cached(
            entry.name, entry.source(), self.card.arch
        ).usage.values()
        return self.card.sm_count * self.tiling.ctas_per_sm(usage.registers)

    def _members(self) -> str:
        formula, tiling = self.formula, self.tiling
        constants = {
            "kOperands": len(formula.operands),
            "kSums": len(formula.terms),
            "kLevels": max(formula.levels) + 1,
            "kResults": len(formula.results),
            "kColumnSums": self._column_sums,
            "kColumns": self.operands[0].shape[-1],
            "kThreads": tiling.threads,
            "kLanes": tiling.lanes,
            "kPieces": tiling.pieces,
            "kHoldsColumns": tiling.holds_columns,
        }
        pairs = zip(formula.operands, self.operands, strict=True)
        operands = (f"{{Role::{role.name}, {x.dtype.itemsize}}}" for role, x in pairs)
        results = (
            f"{{Role::{role.name}, {dtype.itemsize}, Dtype::{DTYPE_NAMES[dtype.name]}}}"
            for role, dtype in self._forms
        )
        return (
            "".join(f"static constexpr u32 {name} = {x:d};\n" for name, x in constants.items())
            + _table("Form", "operand", operands)
            + _table("Form", "result", results)
            + _table("u32", "level", map(str, formula.levels))
            + function_source(formula.expression, _FLOAT32)
        )


def _table(type_: str, name: str, entries: Iterable[str]) -> str:
    """A function, because device code cannot index a static member."""
    return (
        f"static GPUMEM_CONSTEXPR {type_} {name}(u32 i) {{\n"
        f"  constexpr {type_} kTable[] = {{{', '.join(entries)}}};\n"
        "  return kTable[i];\n}\n"
    )
