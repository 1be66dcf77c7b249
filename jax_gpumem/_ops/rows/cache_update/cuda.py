"""The kernel of ffi/kernels/rows/cache_update.cuh."""

import dataclasses
import math
from collections.abc import Sequence

import jax
from jax.core import ShapedArray

from jax_gpumem._card import Card
from jax_gpumem._cuda.buffer_kernel import ceil_div
from jax_gpumem._cuda.entry_point import Argument, EntryPoint, braced, pointer
from jax_gpumem._gemm.cuda.scalar_code import function_source
from jax_gpumem._ops.rows.cache_update.formula import Formula, Part, Result
from jax_gpumem._rewriting.boxes import Places

_THREADS = 128


@dataclasses.dataclass(frozen=True)
class CacheUpdateKernel:
    formula: Formula
    operands: Sequence[ShapedArray]
    results: Sequence[ShapedArray]
    card: Card

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        sizes = [math.prod(part.sizes) for x in self.formula.results for part in x.parts]
        grid = sum(ceil_div(size, 2 * _THREADS) for size in sizes), 1, 1
        aliases = {x.cache: i for i, x in enumerate(self.formula.results) if x.cache is not None}
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.results]
        launch = self.entry_point().launch(self.card.arch, grid=grid)
        return launch(operands, types, aliases=aliases)

    def entry_point(self) -> EntryPoint:
        functions, types, arguments = list[str](), [], []
        for number, result in enumerate(self.formula.results):
            dtype = self.results[number].dtype
            for part in result.parts:
                name = f"part{len(functions)}"
                source = function_source(part.expression, dtype)
                functions.append(f"namespace {name} {{\n{source}}}\n")
                counts = f"{len(part.sizes)}, {len(part.sources)}, {len(result.starts)}"
                types.append(f"Part<{name}::Function, u{8 * dtype.itemsize}, {counts}>")
                arguments.append(self._part(name, part, result, len(self.operands) + number))
        kernel = f"using Kernel = CacheUpdate<{_THREADS}, {', '.join(types)}>;\n"
        return EntryPoint(
            name="gpumem_cache_update",
            headers=["rows/cache_update.cuh"],
            definitions=f"using namespace rows;\n{''.join(functions)}{kernel}",
            arguments=arguments,
            threads=_THREADS,
            min_blocks=1,
        )

    def _part(self, name: str, part: Part, result: Result, buffer: int) -> Argument:
        """All but its addresses are constants, so finding a place takes no division."""
        sources = (
            braced(
                pointer("const void", f"{name}_source{i}", operand),
                _numbers(self.operands[operand].dtype.itemsize),
                _places(places),
            )
            for i, (operand, places) in enumerate(part.sources)
        )
        starts = (
            braced(pointer("const i32", f"{name}_start{i}", operand), _numbers(*rest))
            for i, (operand, *rest) in enumerate(result.starts)
        )
        return braced(
            braced(_numbers(*part.sizes)),
            braced(*sources),
            pointer("void", f"{name}_result", buffer),
            _places(part.places),
            braced(*starts),
        )


def _numbers(*numbers: int) -> Argument:
    return Argument(", ".join(f"{x:d}" for x in numbers), {})


def _places(places: Places) -> Argument:
    return braced(_numbers(places.first), braced(_numbers(*places.strides)))
