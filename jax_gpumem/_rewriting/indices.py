"""Names one element of an array by variables, in a way that survives reshapes.

A reshape merges and splits axes, so the place along an axis is a number of several digits. Where
heads `n` are split into groups of 4, the two new axes have the digits `n // 4` and `n % 4`.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_gpumem._core.graph import Value
from jax_gpumem._errors import Obstacle


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    size: int


class Digit(NamedTuple):
    """`variable // stride % size`."""

    variable: Variable
    stride: int
    size: int

    def overlaps(self, other: "Digit") -> bool:
        ends = self.stride * self.size, other.stride * other.size
        return self.variable is other.variable and max(self.stride, other.stride) < min(ends)


# The most significant digit is first. An axis of size 1 has none.
Axis = tuple[Digit, ...]
Index = tuple[Axis, ...]


class Element(NamedTuple):
    value: Value
    at: Index

    @property
    def digits(self) -> Axis:
        return digits_of(self.at)


def new_axis(size: int) -> Axis:
    return () if size == 1 else (Digit(Variable(size), 1, size),)


def digits_of(index: Iterable[Axis]) -> Axis:
    return tuple(itertools.chain.from_iterable(index))


def size_of(digits: Iterable[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


def variables_of(digits: Iterable[Digit]) -> set[Variable]:
    return {digit.variable for digit in digits}


def merged(digits: Iterable[Digit]) -> Axis:
    """The shortest form of an axis, so that equal places compare as equal."""
    found: list[Digit] = []
    for digit in digits:
        if found and found[-1][:2] == (digit.variable, digit.stride * digit.size):
            digit = digit._replace(size=found.pop().size * digit.size)
        found.append(digit)
    return tuple(found)


def reshaped(digits: Iterable[Digit], shape: Sequence[int]) -> Index | None:
    """None if an axis of that shape would end within a digit, at a size that does not divide it."""
    pending, index = list(reversed(merged(digits))), []
    for size in shape:
        axis = []
        while size > 1:
            digit = pending.pop()
            if size % digit.size:
                rest, remainder = divmod(digit.size, size)
                if remainder:
                    return None
                pending.append(digit._replace(size=rest))
                digit = Digit(digit.variable, digit.stride * rest, size)
            axis.append(digit)
            size //= digit.size
        index.append(tuple(axis))
    return tuple(index)


def split_like(digits: Iterable[Digit], others: Iterable[Digit]) -> Axis:
    """The digits, each cut wherever one of the others starts or ends within it."""
    cuts: dict[Variable, set[int]] = collections.defaultdict(set)
    for other in others:
        cuts[other.variable] |= {other.stride, other.stride * other.size}
    found = []
    for variable, stride, size in digits:
        inner = (cut for cut in cuts[variable] if stride < cut < stride * size)
        for high, low in itertools.pairwise([stride * size, *sorted(inner, reverse=True), stride]):
            if high % low:
                raise Obstacle(f"an axis of {variable.size} is split in two ways that do not nest")
            found.append(Digit(variable, low, high // low))
    return tuple(found)


def rearranged(array: jax.Array, index: Index, target: Index) -> jax.Array:
    """The array with the axes of `target`. Those along which it does not vary have size 1."""
    every = digits_of((*index, *target))
    own = split_like(digits_of(index), every)
    axes = [split_like(axis, every) for axis in target]
    axes = [axis if {*axis} & {*own} else () for axis in axes]
    parts = [part for axis in axes for part in _runs(axis, own)]
    stored = sorted((x for x in parts if x and x[0] in own), key=lambda x: own.index(x[0]))
    # Axes of size 1 stay where they are, so that a kernel sees a plain transposition.
    others = [place for place, part in enumerate(parts) if part not in stored]
    lying = iter(stored)
    sources = [part if place in others else next(lying) for place, part in enumerate(parts)]
    array = array.reshape([size_of(x) if x in stored else 1 for x in sources])
    array = array.transpose([i if i in others else sources.index(x) for i, x in enumerate(parts)])
    return jnp.broadcast_to(array, [*map(size_of, parts)]).reshape([*map(size_of, axes)])


def _runs(axis: Axis, stored: Axis) -> list[Axis]:
    """Divides an axis into the fewest parts whose digits lie side by side in `stored`."""
    neighbours, runs = {*itertools.pairwise(stored)}, [axis[:1]]
    for pair in itertools.pairwise(axis):
        if pair in neighbours:
            runs[-1] += pair[1:]
        else:
            runs.append(pair[1:])
    return runs
