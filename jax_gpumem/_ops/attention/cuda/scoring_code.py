"""Writes a `Scoring` as the C++ struct that ffi/kernels/attention/scores.cuh calls."""

import dataclasses
import functools
import math
import textwrap
from collections.abc import Sequence

import jax
import numpy as np

from jax_gpumem._cuda import entry_point
from jax_gpumem._cuda.entry_point import Argument, braced
from jax_gpumem._cuda.launch import TiledTensorMap
from jax_gpumem._gemm.cuda.scalar_code import function_source
from jax_gpumem._ops.attention.cuda.expressions import (
    Function,
    Functions,
    functions_of,
    operands_of,
)
from jax_gpumem._ops.attention.cuda.mask_bounds import Range, ranges_by_block
from jax_gpumem._ops.attention.problem import Problem
from jax_gpumem._ops.attention.scoring import KEY, QUERY

_BITS = {1: "u8", 2: "u16", 4: "u32"}


@dataclasses.dataclass(frozen=True)
class ScoringCode:
    problem: Problem
    block: tuple[int, int, int, int] = (1, 1, 1, 1)
    """The scores of a tile and a step, along [batch, heads, queries, keys]."""
    staged: tuple[int, ...] = ()
    """The operands that come through shared memory."""
    with_slope: bool = False

    @property
    def buffers(self) -> int:
        return len(self._fields)

    def arrays(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """What the kernel reads: operands, and their ranges in each block."""
        ranges = (end for i in self._ranged for end in ranges_by_block(operands[i], self.block))
        return [*(operands[i] for i in self._read), *ranges]

    def argument(self, first_buffer: int) -> Argument:
        """The struct, where `arrays` are the launch's buffers from `first_buffer` on."""

        def field(buffer: int, name: str, array: jax.ShapeDtypeStruct) -> Argument:
            size = array.dtype.itemsize
            if name in self._staged_fields:
                swizzle = math.gcd(self.block[KEY] * size, 128)
                box = swizzle // size, self.block[QUERY], 1, 1
                panels = TiledTensorMap(buffer, (3, 2, 1, 0), box, swizzle_bytes=swizzle)
                return entry_point.grid_constant("TensorMap", name, panels)
            sizes = (entry_point.u32(f"{name}_{i}", array.shape[i]) for i in (1, 2, 3))
            return braced(entry_point.pointer(f"const {_BITS[size]}", name, buffer), *sizes)

        numbered = enumerate(self._fields.items(), first_buffer)
        return braced(*(field(buffer, *item) for buffer, item in numbered))

    def source(self) -> str:
        lines = [*self._staging(), *self._functions_source()]
        for name, array in self._fields.items():
            is_staged = name in self._staged_fields
            type_ = "const TensorMap&" if is_staged else f"Broadcast<{_layout(array)}>"
            lines.append(f"{type_} {name};")
        return _struct("GeneratedScoring", "\n".join(lines)) + "\n"

    def _staging(self) -> list[str]:
        """A block that only the mask reads is loaded only for a step that is masked."""
        members, sizes, loads = [], ["0"], []
        for i in self.staged:
            layout = f"{_layout(self.problem.operands[i])}, {self.block[QUERY]}, {self.block[KEY]}"
            is_needed = "true" if i in self._read_for_scores else "with_mask"
            members.append(f"StagedBlock<{layout}> x{i};")
            sizes.append(f"({is_needed} ? sizeof(Staged::x{i}) : 0)")
            loads.append(f"if ({is_needed}) to.x{i}.load(x{i}, full, first);")
        return [
            _struct("Staged", "\n".join(members)),
            "static GPUMEM_CONSTEXPR u32 staged_bytes(bool with_mask)"
            f" {{ return {' + '.join(sizes)}; }}",
            "GPUMEM_DEVICE void stage(Staged& to, Mbarrier& full, Position first, bool with_mask)"
            f" const {{ {' '.join(loads)} }}",
        ]

    def _functions_source(self) -> list[str]:
        scoring = self.problem.scoring
        functions = {
            "Score": self._functions.score,
            "Slope": self._slope,
            "Mask": self._functions.mask,
            "Bounds": self._functions.bounds(self._ranged),
        }
        flags = {
            # The fast way takes the largest product for the largest score.
            "kHasScore": scoring.score is not None or not np.float32(scoring.scale) > 0,
            "kHasSlope": functions["Slope"] is not None,
            "kHasMask": scoring.mask is not None,
            "kHasQueryLengths": scoring.query_lengths is not None,
            "kHasSinks": scoring.sinks is not None,
        }
        elements = ["at.query", "at.key"]
        ends = ["first.query", "last.query", "first.key", "last.key"]
        for i in range(len(self.problem.operands)):
            elements.append(f"{'staged.' * (i in self.staged)}x{i}[at]")
            is_ranged = i in self._ranged
            ends += [f"low{i}[block]", f"high{i}[block]"] if is_ranged else [f"x{i}[first]"] * 2

        def call(name: str, x: str, inputs: Sequence[str], otherwise: str) -> str:
            if (function := functions[name]) is None:
                return otherwise
            bits = [inputs[i] for i in function.sources] or ["0U"]
            results = len(function.expression.results)
            code = f"evaluate<{name}::Function, {results}>({', '.join([x, *bits])})"
            return code + "[0]" * (results == 1)

        def operand(index: int | None, convert: str, otherwise: str) -> str:
            return otherwise if index is None else f"{convert}(x{index}[at])"

        element = "Element at, const Staged& staged"
        methods = {
            f"float score(float x, {element})": call("Score", "x", elements, "x"),
            f"float slope(float x, {element})": call("Slope", "x", elements, "1"),
            f"bool sees({element})": call("Mask", "0", elements, "1") + " != 0",
            "Vector<float, 2> mask_bounds(Position first, Position last, Position block)": call(
                "Bounds", "0", ends, "{1, 1}"
            ),
            "i32 query_length(Position at)": operand(scoring.query_lengths, "i32", "0x7FFFFFFF"),
            "float sink(Position at)": operand(scoring.sinks, "__uint_as_float", "-kInfinity"),
        }
        return [
            *(f"static constexpr bool {name} = {str(x).lower()};" for name, x in flags.items()),
            *(
                _struct(name, function_source(function.expression, np.dtype(np.float32)))
                for name, function in functions.items()
                if function
            ),
            *(f"GPUMEM_DEVICE {head} const {{ return {x}; }}" for head, x in methods.items()),
        ]

    @property
    def _functions(self) -> Functions:
        return functions_of(self.problem.scoring)

    @property
    def _slope(self) -> Function | None:
        return self._functions.slope if self.with_slope else None

    @property
    def _read_for_scores(self) -> set[int]:
        """A custom derivative may read an operand that its function does not."""
        return operands_of(self._functions.score) | operands_of(self._slope)

    @functools.cached_property
    def _read(self) -> list[int]:
        scoring = self.problem.scoring
        special = {x for x in (scoring.query_lengths, scoring.sinks) if x is not None}
        return sorted(self._read_for_scores | operands_of(self._functions.mask) | special)

    @functools.cached_property
    def _ranged(self) -> list[int]:
        """The mask's operands that vary within a block."""
        operands = self.problem.operands
        return [
            i
            for i in sorted(operands_of(self._functions.mask))
            if any(min(sizes) > 1 for sizes in zip(operands[i].shape, self.block, strict=True))
        ]

    @functools.cached_property
    def _fields(self) -> dict[str, jax.ShapeDtypeStruct]:
        names = [f"x{i}" for i in self._read]
        names += [f"{end}{i}" for i in self._ranged for end in Range._fields]
        return dict(zip(names, jax.eval_shape(self.arrays, self.problem.operands), strict=True))

    @property
    def _staged_fields(self) -> list[str]:
        return [f"x{i}" for i in self.staged]


def _layout(array: jax.ShapeDtypeStruct) -> str:
    """The template arguments that describe an operand."""
    axes = sum(1 << axis for axis, size in enumerate(array.shape) if size > 1)
    return f"{_BITS[array.dtype.itemsize]}, {axes:#06b}"


def _struct(name: str, body: str) -> str:
    return f"struct {name} {{\n{textwrap.indent(body.rstrip(), '  ')}\n}};"
