"""Writes a `Scoring` as the C++ struct that ffi/kernels/attention/scores.cuh calls."""

import dataclasses
import functools
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_gpumem._cuda import entry_point
from jax_gpumem._cuda.entry_point import Argument
from jax_gpumem._epilogue import expression as ir
from jax_gpumem._epilogue.expression import Expression, Node
from jax_gpumem._epilogue.extraction import extract
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm.cuda.scalar_code import function_source
from jax_gpumem._ops.attention.cuda.mask_bounds import Range, bounds_of, ranges_by_block
from jax_gpumem._ops.attention.problem import Problem

_FLOAT32 = np.dtype(np.float32)
_BITS = {1: "u8", 2: "u16", 4: "u32"}
# A quick tanh is good to about 2^-22 of 1, and a soft cap multiplies that error.
_LARGEST_CAP_FOR_QUICK_TANH = 256


class _Function(NamedTuple):
    expression: Expression
    sources: tuple[int, ...]
    """For each of the expression's operands, its place among the jaxpr's inputs after the score."""


@dataclasses.dataclass(frozen=True)
class ScoringCode:
    """Raises an `Obstacle` for a function that the kernels cannot compute."""

    problem: Problem
    block: tuple[int, int, int, int] = (1, 1, 1, 1)
    """The scores that the kernel judges at once, along [batch, heads, queries, keys]."""

    def check(self) -> None:
        for function in self._score, self._mask:
            if function and (count := function.expression.operations) > ir.MAX_OPERATIONS:
                raise Obstacle(
                    f"a score or a mask has {count} operations, and a kernel takes"
                    f" {ir.MAX_OPERATIONS}"
                )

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
            pointer = entry_point.pointer(f"const {_BITS[array.dtype.itemsize]}", name, buffer)
            sizes = (entry_point.u32(f"{name}_{i}", array.shape[i]) for i in (1, 2, 3))
            return entry_point.braced(pointer, *sizes)

        numbered = enumerate(self._fields.items(), first_buffer)
        return entry_point.braced(*(field(buffer, *item) for buffer, item in numbered))

    def source(self, with_slope: bool = False) -> str:
        scoring = self.problem.scoring
        slope = self._slope() if with_slope and self._score else None
        flags = {
            "kHasScore": self._score is not None or not scoring.scale > 0,
            "kHasSlope": slope is not None,
            "kHasMask": self._mask is not None,
            "kHasQueryLengths": scoring.query_lengths is not None,
            "kHasSinks": scoring.sinks is not None,
        }
        functions = {"Score": self._score, "Slope": slope, "Mask": self._mask}
        functions["Bounds"] = self._bounds() if self._mask else None
        elements = ["at.query", "at.key", *(f"x{i}[at]" for i in range(len(self.problem.operands)))]
        ends = ["first.query", "last.query", "first.key", "last.key"]
        for i in range(len(self.problem.operands)):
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

        methods = {
            "float score(float x, Position at)": call("Score", "x", elements, "x"),
            "float slope(float x, Position at)": call("Slope", "x", elements, "1"),
            "bool sees(Position at)": call("Mask", "0", elements, "1") + " != 0",
            "Vector<float, 2> mask_bounds(Position first, Position last, Position block)": call(
                "Bounds", "0", ends, "{1, 1}"
            ),
            "i32 query_length(Position at)": operand(scoring.query_lengths, "i32", "0x7FFFFFFF"),
            "float sink(Position at)": operand(scoring.sinks, "__uint_as_float", "-kInfinity"),
        }
        lines = [f"static constexpr bool {name} = {str(x).lower()};" for name, x in flags.items()]
        for name, function in functions.items():
            if function:
                code = function_source(function.expression, _FLOAT32)
                lines.append(f"struct {name} {{\n{textwrap.indent(code, '  ')}}};")
        lines += [f"GPUMEM_DEVICE {head} const {{ return {x}; }}" for head, x in methods.items()]
        for name, array in self._fields.items():
            axes = sum(1 << axis for axis, size in enumerate(array.shape) if size > 1)
            lines.append(f"Broadcast<{_BITS[array.dtype.itemsize]}, {axes:#06b}> {name};")
        return "struct GeneratedScoring {\n" + textwrap.indent("\n".join(lines), "  ") + "\n};\n"

    @functools.cached_property
    def _plain_score(self) -> _Function | None:
        score = self.problem.scoring.score
        return _compile(score, "score", products=1) if score else None

    @functools.cached_property
    def _score(self) -> _Function | None:
        return self._plain_score and self._with_quick_tanh(self._plain_score)

    @functools.cached_property
    def _mask(self) -> _Function | None:
        mask = self.problem.scoring.mask
        return _compile(mask, "mask", products=0) if mask else None

    def _slope(self) -> _Function | None:
        """None where it is 1, as with a bias."""
        score, function = self.problem.scoring.score, self.problem.scoring.score_function
        assert score is not None
        assert function is not None
        gradient = jax.grad(function)
        slope = _compile(_trace(gradient, score.in_avals), "score's derivative", products=1)
        result = slope.expression.nodes[slope.expression.results[0]]
        return (
            None if result == Node.constant(np.ones((), _FLOAT32)) else self._with_quick_tanh(slope)
        )

    def _bounds(self) -> _Function:
        mask = self.problem.scoring.mask
        assert mask is not None

        def function(*ends: jax.Array) -> list[jax.Array]:
            ranges = [Range(*pair) for pair in zip(ends[::2], ends[1::2], strict=True)]
            for i in set(range(len(self.problem.operands))) - {*self._ranged}:
                ranges[2 + i] = Range(ranges[2 + i].low, ranges[2 + i].low)
            return [*map(jax.numpy.asarray, bounds_of(mask, ranges))]

        types = [aval for aval in mask.in_avals for _ in range(2)]
        return _compile(_trace(function, types), "mask", products=0)

    def _with_quick_tanh(self, function: _Function) -> _Function:
        """For a score whose every tanh is only multiplied by a modest cap."""
        assert self._plain_score is not None
        nodes = self._plain_score.expression.nodes
        for node in nodes:
            arguments = [nodes[x] for x in node.arguments]
            if any(x.op == "tanh" for x in arguments) and not (
                node.op == "mul" and any(map(_is_modest_cap, arguments))
            ):
                return function
        quick = (
            x._replace(op="fast_tanh") if x.op == "tanh" else x for x in function.expression.nodes
        )
        return function._replace(
            expression=dataclasses.replace(function.expression, nodes=(*quick,))
        )

    @functools.cached_property
    def _read(self) -> list[int]:
        scoring = self.problem.scoring
        special = (x for x in (scoring.query_lengths, scoring.sinks) if x is not None)
        return sorted({*_operands_of(self._score), *_operands_of(self._mask), *special})

    @functools.cached_property
    def _ranged(self) -> list[int]:
        """The mask's operands that vary within a block."""
        operands = self.problem.operands
        return [
            i
            for i in _operands_of(self._mask)
            if any(min(sizes) > 1 for sizes in zip(operands[i].shape, self.block, strict=True))
        ]

    @functools.cached_property
    def _fields(self) -> dict[str, jax.ShapeDtypeStruct]:
        names = [f"x{i}" for i in self._read]
        names += [f"{end}{i}" for i in self._ranged for end in Range._fields]
        return dict(zip(names, jax.eval_shape(self.arrays, self.problem.operands), strict=True))


def _operands_of(function: _Function | None) -> list[int]:
    return sorted(x - 2 for x in function.sources if x >= 2) if function else []


def _is_modest_cap(node: Node) -> bool:
    return node.op == ir.CONSTANT and abs(float(node.value)) <= _LARGEST_CAP_FOR_QUICK_TANH


def _trace(function: Callable[..., Any], avals: Sequence[Any]) -> Any:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct((), x.dtype) for x in avals))


def _compile(jaxpr: Any, what: str, products: int) -> _Function:
    try:
        extraction = extract(jaxpr, products)
    except Obstacle as obstacle:
        raise Obstacle(str(obstacle).replace("the epilogue", f"the {what}")) from None
    if extraction.prepared:
        value = extraction.prepared[0]
        raise Obstacle(f"the {what} needs {value.name} of {value.aval}, which the kernels lack")
    return _Function(extraction.expression, tuple(leaf.source for leaf in extraction.leaves))
