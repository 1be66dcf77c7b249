"""Reads an array backwards, through views, concatenations and elementwise steps.

It follows a whole box of elements at once. Their coordinates in an array are a matrix with a row
for each of its axes: the first element's coordinate, and then a step for each axis of the box.
"""

import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_gpumem._core import calls
from jax_gpumem._core.graph import Step, Value
from jax_gpumem._epilogue.expression import CALLED, Expression
from jax_gpumem._errors import Obstacle
from jax_gpumem._rewriting import kinds, views
from jax_gpumem._rewriting.constants import contents
from jax_gpumem._rewriting.reading import is_plain
from jax_gpumem._rewriting.scalars import expression_of, is_literal, on_scalars

_MOST_BOXES, _MOST_READS = 4, 128
_JOINS = ("concatenate", "stack")
_MOVES = ("broadcast_in_dim", "rev", "slice", "split", "transpose", "unstack")


class Places(NamedTuple):
    """Where a box's elements lie in an array, counted in its elements."""

    first: int
    strides: tuple[int, ...]


class Box(NamedTuple):
    first: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def coordinates(self) -> np.ndarray:
        return np.column_stack([self.first, np.eye(len(self.sizes))]).astype(np.int64)

    def cut(self, axis: int, count: int) -> list["Box"]:
        """Into the first `count` places along that axis, and the rest."""
        on_axis = np.arange(len(self.sizes)) == axis
        head, skipped = np.where(on_axis, count, self.sizes), on_axis * count
        pairs = (self.first, head), (self.first + skipped, self.sizes - skipped)
        return [Box(tuple(map(int, first)), tuple(map(int, sizes))) for first, sizes in pairs]

    def bounds(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least and the largest coordinate along each of the array's axes."""
        first, reach = coordinates[:, 0], coordinates[:, 1:] * (np.array(self.sizes, int) - 1)
        return first + reach.clip(max=0).sum(1), first + reach.clip(min=0).sum(1)

    def reshaped(
        self, coordinates: np.ndarray, old: Sequence[int], new: Sequence[int]
    ) -> np.ndarray:
        first, strides = places(coordinates, old)
        # The first element and its neighbour along each axis settle it, if the box stays in range.
        probes = [first, *(first + x * (n > 1) for x, n in zip(strides, self.sizes, strict=True))]
        found = np.array(probes) // strides_of(new)[:, None] % np.array(new, int)[:, None]
        found[:, 1:] -= found[:, :1]
        least, most = self.bounds(found)
        if (least < 0).any() or (most >= new).any():
            raise Obstacle("a reshape leaves its elements without strides")
        return found


class Reading(NamedTuple):
    """How a box of an array's elements is computed."""

    box: Box
    coordinates: np.ndarray
    expression: Expression
    sources: list[tuple[Value, Places]]
    steps: list[Step]


class _Straddles(Exception):
    """The box covers several arguments of a concatenation. Its arguments say where to cut it."""


def strides_of(shape: Sequence[int]) -> np.ndarray:
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)


def places(coordinates: np.ndarray, shape: Sequence[int]) -> Places:
    first, *strides = map(int, strides_of(shape) @ coordinates)
    return Places(first, tuple(strides))


def read(
    value: Value, through: Container[Step] = (), cut: tuple[int, int] | None = None
) -> list[Reading]:
    """Raises an `Obstacle` unless a few boxes cover the array.

    It goes `through` those steps even where a box repeats their results. It starts with any `cut`.
    """
    shape = _finest_shape(value)
    whole = Box((0,) * len(shape), shape)
    pending, found = whole.cut(*cut) if cut else [whole], list[Reading]()
    while pending:
        if len(pending) + len(found) > _MOST_BOXES:
            raise Obstacle("it has too many parts")
        box = pending.pop(0)
        try:
            at = box.reshaped(box.coordinates, shape, value.aval.shape)
            found.append(_Reader(box, through).read(value, at))
        except _Straddles as where:
            pending += box.cut(*where.args)
    return found


def read_terms(total: Value, at: Places, box: Box, through: Container[Step]) -> Reading:
    """Those of the sums at these places. The box gains the summed axis, as its last."""
    assert total.step is not None
    (terms,), (axis, *others) = total.arguments, total.step.params["axes"]
    if others:
        raise Obstacle("it is a sum along several axes")
    longer = Box((*box.first, 0), (*box.sizes, terms.aval.shape[axis]))
    flat = np.array([[at.first, *at.strides, 0]])
    of_sums = longer.reshaped(flat, (total.aval.size,), total.aval.shape)
    try:
        return _Reader(longer, through).read(
            terms, np.insert(of_sums, axis, longer.coordinates[-1], 0)
        )
    except _Straddles:
        raise Obstacle("its terms are of several kinds") from None


def _finest_shape(value: Value) -> tuple[int, ...]:
    """A reshape may merge the axis along which arrays were joined, as in interleaving pairs."""
    strides = {value.aval.size, *strides_of(value.aval.shape)}
    while value.name in ("convert_element_type", "reshape"):
        value = value.arguments[0]
        strides.update(strides_of(value.aval.shape))
    pairs = [*itertools.pairwise(sorted(strides, reverse=True))]
    if any(outer % inner for outer, inner in pairs):
        raise Obstacle("its reshapes have no axes in common")
    return tuple(int(outer // inner) for outer, inner in pairs) or (1,)


class _Reader:
    def __init__(self, box: Box, through: Container[Step]) -> None:
        self._box, self._through = box, through
        self._sources: dict[tuple[Value, Places], int] = {}
        self._steps: list[Step] = []

    def read(self, value: Value, at: np.ndarray) -> Reading:
        element = self._element(value, at)
        if not (dtypes := [x.aval.dtype for x, _ in self._sources]):
            raise Obstacle("a part of it is a constant")
        expression = expression_of(lambda *scalars: [element(scalars)], dtypes)
        return Reading(self._box, at, expression, [*self._sources], self._steps)

    def _element(self, value: Value, at: np.ndarray) -> Callable[[Sequence[Any]], Any]:
        """A function from an element of each source to that of the value."""
        if is_literal(value):
            return lambda _: contents(value)
        if not is_plain(value):
            raise Obstacle("an array's size is not known")
        step = value.step
        if step is None or not self._goes_through(step, at):
            view = value, places(at, value.aval.shape)
            number = self._sources.setdefault(view, len(self._sources))
            return lambda scalars: scalars[number]
        self._steps.append(step)
        if len(self._steps) > _MOST_READS:
            raise Obstacle("it has too many steps")
        if step.name in _JOINS:
            return self._element(*self._joined(step, at))
        if views.keeps_order(step):
            # The shapes between several reshapes might have no strides for the box.
            source = step.arguments[0]
            while source.step and not source.step.function and views.keeps_order(source.step):
                self._steps.append(source.step)
                source = source.arguments[0]
            there = self._box.reshaped(at, value.aval.shape, source.aval.shape)
            return self._element(source, there)
        if step.name in _MOVES:
            return self._element(step.arguments[0], _moved(value, step, at))
        arguments = [self._element(x, _repeated(at, x.aval.shape)) for x in step.arguments]
        return lambda scalars: on_scalars(step, *(x(scalars) for x in arguments))

    def _goes_through(self, step: Step, at: np.ndarray) -> bool:
        """XLA computes what the box repeats, such as the angles, and layers may then share it."""
        if step.function or calls.is_call(step.equation) or step.name in CALLED:
            return False
        if not all(map(is_plain, step.arguments)):
            return False
        if step.name in _MOVES or views.keeps_order(step):
            return True
        repeats = ~at[:, 1:].any(0) & (np.array(self._box.sizes) > 1)
        is_operation = kinds.is_elementwise(step.equation) and step.name != "stop_gradient"
        is_wanted = step in self._through or not repeats.any()
        return is_wanted and (step.name in _JOINS or is_operation)

    def _joined(self, step: Step, at: np.ndarray) -> tuple[Value, np.ndarray]:
        is_stack = step.name == "stack"
        axis = step.params["axis" if is_stack else "dimension"]
        ends = np.cumsum([1 if is_stack else x.aval.shape[axis] for x in step.arguments])
        least, most = (np.searchsorted(ends, x[axis], "right") for x in self._box.bounds(at))
        if least != most:
            first, *steps = at[axis]
            if len(varying := np.flatnonzero(steps)) > 1 or steps[varying[0]] < 0:
                raise Obstacle("no one cut parts the arguments of a concatenation")
            raise _Straddles(varying[0], math.ceil((ends[least] - first) / steps[varying[0]]))
        within = at.copy()
        within[axis, 0] -= [0, *ends][least]
        return step.arguments[least], np.delete(within, axis, 0) if is_stack else within


def _moved(value: Value, step: Step, at: np.ndarray) -> np.ndarray:
    shape, params, found = step.arguments[0].aval.shape, step.params, at.copy()
    match step.name:
        case "broadcast_in_dim":
            return _repeated(at[[*params["broadcast_dimensions"]]], shape)
        case "transpose":
            return at[np.argsort(params["permutation"])]
        case "rev":
            for axis in params["dimensions"]:
                found[axis] *= -1
                found[axis, 0] += shape[axis] - 1
        case "slice":
            found *= np.array(params["strides"] or [1] * len(shape), int)[:, None]
            found[:, 0] += np.array(params["start_indices"], int)
        case "split":
            found[params["axis"], 0] += sum(params["sizes"][: step.results.index(value)])
        case "unstack":
            found = np.insert(at, params["axis"], 0, 0)
            found[params["axis"], 0] = step.results.index(value)
    return found


def _repeated(at: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """In an argument that is a scalar, or is repeated along its axes of size 1."""
    return at[: len(shape)] * (np.array(shape, int) > 1)[:, None]
