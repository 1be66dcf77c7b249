"""Collects the steps of a score and the conditions of a mask, with the arrays that they read."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_gpumem._ops.attention.scoring import Scoring


class _Term(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    places: dict[int, int]
    """For each argument that is an array, its number among the operands."""

    def __call__(self, leading: tuple[Any, ...], operands: tuple[Any, ...]) -> Any:
        own = (
            operands[self.places[i]] if i in self.places else x
            for i, x in enumerate(self.arguments)
        )
        return self.function(*leading, *own)


@dataclasses.dataclass
class Terms:
    """A term's function gets one element of each JAX array, and its other arguments as they are."""

    operands: list[jax.Array] = dataclasses.field(default_factory=list)
    _steps: list[_Term] = dataclasses.field(default_factory=list)
    _conditions: list[_Term] = dataclasses.field(default_factory=list)

    def operand(self, array: jax.Array) -> int:
        """Adds an array of rank 4, unless it is there already, and returns its number."""
        if not any(x is array for x in self.operands):
            self.operands.append(array)
        return next(i for i, x in enumerate(self.operands) if x is array)

    def change_score(self, function: Callable[..., Any], *arguments: Any) -> None:
        """`function(score, i, j, *arguments)` is applied after the changes so far."""
        self._steps.append(self._term(function, arguments))

    def require(self, function: Callable[..., Any], *arguments: Any) -> None:
        """A query sees a key only if `function(i, j, *arguments)` holds."""
        self._conditions.append(self._term(function, arguments))

    def scoring(self, scale: float, **fields: Any) -> Scoring:
        def score(score: Any, i: Any, j: Any, *operands: Any) -> Any:
            for step in self._steps:
                score = step((score, i, j), operands)
            return score

        def mask(i: Any, j: Any, *operands: Any) -> Any:
            return functools.reduce(
                jnp.logical_and, (x((i, j), operands) for x in self._conditions)
            )

        functions = score if self._steps else None, mask if self._conditions else None
        return Scoring.trace(scale, self.operands, *functions, **fields)

    def _term(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> _Term:
        places = {i: self.operand(x) for i, x in enumerate(arguments) if isinstance(x, jax.Array)}
        return _Term(function, arguments, places)
