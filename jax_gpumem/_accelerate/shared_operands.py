"""Finds the products that must stay XLA's on Explicit axes, because of another that reads the same.

XLA's partitioner remembers each move of an array. If its own product has shardings that disagree,
and is handed a move that a `reshard` made, it can fail a check and abort the process.
"""

import collections
import functools

from jax_gpumem._core.graph import Program, Step
from jax_gpumem._core.partition.explicit import operands_moved
from jax_gpumem._rewriting import kinds
from jax_gpumem._rewriting.rewrite import every_rewrite


def products_tied_to_xla(program: Program) -> set[Step]:
    """The products for which we would move an array that one of XLA's products also reads."""
    axes = {x.pattern.name: x.axes for x in every_rewrite() if x.axes}
    readers = collections.defaultdict(list)
    for step in (step for step in program.steps if step.name in axes):
        for place, value in enumerate(step.arguments):
            # XLA merges the equal views and casts that each layer makes of its input.
            readers[kinds.behind(value, *kinds.VIEWS, "convert_element_type")].append((step, place))

    @functools.cache
    def moved(step: Step) -> set[int] | None:
        *operands, result = (x.aval for x in (*step.arguments, *step.results))
        return operands_moved(axes[step.name](step), operands, result)

    return {
        step
        for group in readers.values()
        if len(group) > 1 and any(moved(step) is None for step, _ in group)
        for step, place in group
        if place in (moved(step) or ())
    }
