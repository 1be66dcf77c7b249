"""Reduces a `Scoring`'s jaxprs to the arithmetic that a kernel does for one score."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_gpumem._epilogue import expression as ir
from jax_gpumem._epilogue.expression import Expression, Node
from jax_gpumem._epilogue.extraction import extract
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.attention.cuda.mask_bounds import Range, bounds_of
from jax_gpumem._ops.attention.scoring import Scoring

# A quick tanh is good to about 2^-22 of 1, and a soft cap multiplies that error.
_LARGEST_CAP_FOR_QUICK_TANH = 256
_POSITIONS = 2


class Function(NamedTuple):
    expression: Expression
    sources: tuple[int, ...]
    """For each of the expression's operands, its place among the jaxpr's inputs after the score."""


@dataclasses.dataclass(frozen=True)
class Functions:
    """Each is None where it has nothing to do. An `Obstacle` says what a kernel cannot compute."""

    scoring: Scoring

    @functools.cached_property
    def score(self) -> Function | None:
        return self._as_written and self._with_quick_tanh(self._as_written)

    @functools.cached_property
    def mask(self) -> Function | None:
        return _compile(self.scoring.mask, "mask", products=0) if self.scoring.mask else None

    @functools.cached_property
    def slope(self) -> Function | None:
        """The score's derivative by the product. It is None where that is 1, as with a bias."""
        jaxpr, function = self.scoring.score, self.scoring.score_function
        if jaxpr is None or function is None:
            return None
        gradient = _trace(jax.grad(function), jaxpr.in_avals)
        slope = _compile(gradient, "score's derivative", products=1)
        result = slope.expression.nodes[slope.expression.results[0]]
        is_one = result == Node.constant(np.ones((), np.float32))
        return None if is_one else self._with_quick_tanh(slope)

    def bounds(self, ranged: Sequence[int]) -> Function | None:
        """Of the mask, from both ends of each of its inputs. Only `ranged` operands vary."""
        if (mask := self.scoring.mask) is None:
            return None

        def function(*ends: jax.Array) -> list[jax.Array]:
            pairs = enumerate(zip(ends[::2], ends[1::2], strict=True), -_POSITIONS)
            ranges = [Range(low, high if i < 0 or i in ranged else low) for i, (low, high) in pairs]
            return [*map(jnp.asarray, bounds_of(mask, ranges))]

        twice = [aval for aval in mask.in_avals for _ in range(2)]
        return _compile(_trace(function, twice), "mask", products=0)

    def check(self) -> None:
        for function in self.score, self.mask:
            if function and (count := function.expression.operations) > ir.MAX_OPERATIONS:
                raise Obstacle(
                    f"a score or a mask has {count} operations, and a kernel takes"
                    f" {ir.MAX_OPERATIONS}"
                )

    @functools.cached_property
    def _as_written(self) -> Function | None:
        return _compile(self.scoring.score, "score", products=1) if self.scoring.score else None

    def _with_quick_tanh(self, function: Function) -> Function:
        """Changes it only if every tanh of the score is just multiplied by a modest cap."""
        nodes = self._as_written.expression.nodes if self._as_written else ()
        for node in nodes:
            arguments = [nodes[x] for x in node.arguments]
            is_capped = node.op == "mul" and any(map(_is_modest_cap, arguments))
            if any(x.op == "tanh" for x in arguments) and not is_capped:
                return function
        expression = function.expression
        quick = (x._replace(op="fast_tanh") if x.op == "tanh" else x for x in expression.nodes)
        return function._replace(expression=dataclasses.replace(expression, nodes=(*quick,)))


functions_of = functools.lru_cache(maxsize=64)(Functions)


def operands_of(function: Function | None) -> set[int]:
    """Which of the scoring's operands a score or a mask reads."""
    return {x - _POSITIONS for x in function.sources if x >= _POSITIONS} if function else set()


def _is_modest_cap(node: Node) -> bool:
    return node.op == ir.CONSTANT and abs(float(node.value)) <= _LARGEST_CAP_FOR_QUICK_TANH


def _trace(function: Callable[..., Any], avals: Sequence[Any]) -> Any:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct((), x.dtype) for x in avals))


def _compile(jaxpr: Any, what: str, products: int) -> Function:
    try:
        extraction = extract(jaxpr, products)
    except Obstacle as obstacle:
        raise Obstacle(str(obstacle).replace("the epilogue", f"the {what}")) from None
    if extraction.prepared:
        value = extraction.prepared[0]
        raise Obstacle(f"the {what} needs {value.name} of {value.aval}, which the kernels lack")
    return Function(extraction.expression, tuple(leaf.source for leaf in extraction.leaves))
