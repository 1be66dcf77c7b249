"""What the op computes: a few small arrays, each in the parts that a concatenation joins."""

import dataclasses
from typing import NamedTuple

from jax_gpumem._epilogue.expression import Expression
from jax_gpumem._rewriting.boxes import Places


class Start(NamedTuple):
    """An index of a `dynamic_update_slice` that is known only at run time."""

    operand: int
    wrap: int
    """It is added to a negative index."""
    most: int
    stride: int


class Part(NamedTuple):
    sizes: tuple[int, ...]
    expression: Expression
    sources: tuple[tuple[int, Places], ...]
    """For each of the expression's operands: the op's operand that holds it, and where."""
    places: Places
    """In the result, if all its starts are 0."""


class Result(NamedTuple):
    parts: tuple[Part, ...]
    cache: int | None = None
    """The operand that it updates in place."""
    starts: tuple[Start, ...] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class Formula:
    operands: range
    results: tuple[Result, ...]

    def __repr__(self) -> str:
        return f"Formula({sum(len(x.parts) for x in self.results)} parts)"
