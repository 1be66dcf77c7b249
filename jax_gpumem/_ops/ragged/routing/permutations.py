"""Proves that indices name each token equally often, because they come from an `argsort`.

The sort's result is unknown, but it holds each position once. So the integer steps that follow it
are run here on the positions, however they are written, and the answer is checked.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jax_gpumem._core.graph import Step, Value
from jax_gpumem._errors import Obstacle
from jax_gpumem._rewriting.constants import contents
from jax_gpumem._rewriting.reading import is_plain
from jax_gpumem._rewriting.views import keeps_order

_MOST_STEPS = 64
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "and": np.bitwise_and,
    "convert_element_type": np.asarray,
    "eq": np.equal,
    "lt": np.less,
    "mul": np.multiply,
    "ne": np.not_equal,
    "select_n": lambda which, *cases: np.choose(which, cases, mode="clip"),
    "sign": np.sign,
    "sub": np.subtract,
}
# NumPy rounds a negative quotient the other way, so these are run only on positive numbers.
_DIVISIONS: dict[str, Callable[..., Any]] = {"div": np.floor_divide, "rem": np.remainder}
_OF_ELEMENTS = (), (0,), (0,), (), ()


class Routing(NamedTuple):
    order: Value
    """A permutation: the place that each row had among the visits, before they were sorted."""
    is_by_token: bool
    """Whether a token's visits were neighbours. Otherwise all first visits came first."""


class _Numbers(NamedTuple):
    """An array that is `table[order]`, or with no `order`, the table."""

    table: np.ndarray
    order: Value | None = None


def routing_of(indices: Value, tokens: int) -> Routing | None:
    try:
        table, order = _Reader().read(indices)
    except Obstacle:
        return None
    if order is None or len(table) % tokens:
        return None
    places = np.arange(len(table))
    for is_by_token, expected in (True, places * tokens // len(table)), (False, places % tokens):
        if np.array_equal(table, expected):
            return Routing(order, is_by_token)
    return None


class _Reader:
    def __init__(self) -> None:
        self._found: dict[Value, _Numbers] = {}
        self._steps = 0

    def read(self, value: Value) -> _Numbers:
        """Raises an `Obstacle` unless the numbers are constants, or follow from one permutation."""
        if value not in self._found:
            self._steps += 1
            if (
                self._steps > _MOST_STEPS
                or not is_plain(value)
                or value.aval.dtype.kind not in "biu"
            ):
                raise Obstacle("it is no short formula in integers")
            table, order = self._numbers(value)
            if table.size != value.aval.size:
                raise Obstacle("it repeats the permutation")
            shape = (-1,) if order else value.aval.shape
            self._found[value] = _Numbers(table.astype(value.aval.dtype).reshape(shape), order)
        return self._found[value]

    def _numbers(self, value: Value) -> _Numbers:
        if (step := value.step) is None:
            if (array := contents(value)) is None:
                raise Obstacle("it is an input")
            return _Numbers(array)
        if step.name == "iota" and value.aval.ndim == 1:
            return _Numbers(np.arange(value.aval.size))
        if self._is_permutation(value, step):
            return _Numbers(np.arange(value.aval.size), value)
        if keeps_order(step):
            return self.read(step.arguments[0])
        if step.name in (*_ELEMENTWISE, *_DIVISIONS) and step.params.get("out_dtype") is None:
            return _elementwise(step.name, [*map(self.read, step.arguments)])
        if step.name in ("broadcast_in_dim", "gather", "tile"):
            table, order = self.read(step.arguments[0])
            if order is None:
                return self._moved(step, table)
        raise Obstacle("it comes from some other step")

    def _is_permutation(self, value: Value, step: Step) -> bool:
        """Whether it is sorted positions, or `zeros.at[order].set(positions)`."""
        if step.name not in ("scatter", "sort") or value.aval.ndim != 1:
            return False

        def is_positions(array: Value, *, is_permuted: bool) -> bool:
            table, order = self.read(array)
            return bool(order) == is_permuted and np.array_equal(table, np.arange(value.aval.size))

        if step.name == "sort":
            return is_positions(step.arguments[step.results.index(value)], is_permuted=False)
        _, order, updates = step.arguments
        return (
            step.params["update_jaxpr"] is None
            and tuple(step.params["dimension_numbers"]) == _OF_ELEMENTS
            and is_positions(order, is_permuted=True)
            and is_positions(updates, is_permuted=False)
        )

    def _moved(self, step: Step, constant: np.ndarray) -> _Numbers:
        if step.name == "tile":
            return _Numbers(np.tile(constant, step.params["reps"]))
        if step.name == "broadcast_in_dim":
            shape, axes = step.results[0].aval.shape, step.params["broadcast_dimensions"]
            new = [axis for axis in range(len(shape)) if axis not in axes]
            spread = np.expand_dims(constant.transpose(np.argsort(axes)), new)
            return _Numbers(np.broadcast_to(spread, shape))
        places, order = self.read(step.arguments[1])
        is_of_elements = tuple(step.params["dimension_numbers"]) == _OF_ELEMENTS
        if not is_of_elements or places.min() < 0 or places.max() >= constant.size:
            raise Obstacle("it gathers other things than elements that are there")
        return _Numbers(constant[places], order)


def _elementwise(name: str, arguments: list[_Numbers]) -> _Numbers:
    tables, orders = [x.table for x in arguments], {x.order for x in arguments if x.order}
    if orders:
        if len(orders) > 1 or any(x.table.min() != x.table.max() for x in arguments if not x.order):
            raise Obstacle("it depends on a row's position too, or on two permutations")
        tables = [x.table if x.order else x.table.flat[0] for x in arguments]
    if name in _DIVISIONS and (np.min(tables[0]) < 0 or np.min(tables[1]) <= 0):
        raise Obstacle("it divides negative numbers, or by zero")
    function = (_ELEMENTWISE | _DIVISIONS)[name]
    return _Numbers(np.asarray(function(*tables)), *orders)
