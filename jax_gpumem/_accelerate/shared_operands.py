"""Finds the products that must stay XLA's on Explicit axes, because of another that reads the same.

XLA's partitioner remembers each move of an array. If its own product has shardings that disagree,
and is handed a move that a `reshard` made, it can fail a check and abort the process.
"""

import collections
import functools

from jax_gpumem._accelerate import kinds
from jax_gpumem._accelerate.program import Program, Step, Value
from jax_gpumem._contraction import Contraction
from jax_gpumem._convolution import Convolution
from jax_gpumem._ragged import Side
from jax_gpumem._rules.conv.primitive import conv_p
from jax_gpumem._rules.dot import dot_p
from jax_gpumem._rules.partition.explicit import operands_moved

_PRODUCTS = "conv_general_dilated", "dot_general"


def products_tied_to_xla(program: Program) -> set[Step]:
    """Ours would move an operand of each, which a product that is left to XLA also reads."""
    readers = collections.defaultdict(list)
    for step in (step for step in program.steps if step.name in _PRODUCTS):
        for place, value in enumerate(step.arguments):
            readers[_source(value)].append((step, place))
    moved = functools.cache(_operands_moved)
    return {
        step
        for group in readers.values()
        if len(group) > 1 and any(moved(step) is None for step, _ in group)
        for step, place in group
        if place in (moved(step) or ())
    }


def _operands_moved(step: Step) -> set[int] | None:
    lhs, rhs, result = (x.aval for x in (*step.arguments, *step.results))
    if step.name == "dot_general":
        numbers = step.params["dimension_numbers"]
        labels = Contraction.from_dimension_numbers(numbers, lhs.ndim, rhs.ndim)
        return operands_moved(dot_p, (lhs, rhs), result, contraction=labels)
    params = {"convolution": Convolution.of(step.params), "result": Side.OUT, "shape": result.shape}
    return operands_moved(conv_p, (lhs, rhs), result, **params)


def _source(value: Value) -> Value:
    """XLA merges the equal views and casts that each layer makes of its input."""
    while value.step and value.step.name in (*kinds.VIEWS, "convert_element_type"):
        value = value.step.arguments[0]
    return value
