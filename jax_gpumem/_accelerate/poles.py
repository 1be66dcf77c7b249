"""Finds the values in which a rounding error could end as a NaN or an infinity.

The diagonal of `s - u @ u.T` is exactly 0 if both terms are rounded, and else may be negative. A
square root of that must see it rounded as the program says.
"""

from itertools import compress
from typing import Any

from jax_gpumem import _jax_private
from jax_gpumem._core import calls
from jax_gpumem._core.graph import Program, Step, Value
from jax_gpumem._rewriting import kinds

# They have a pole, or an edge to their domain.
_PARTIAL = frozenset(
    name
    for kind in (
        "div log log1p log2 pow rem rsqrt sqrt",
        "acos acosh asin atanh digamma erf_inv lgamma tan",
    )
    for name in kind.split()
)


# For each of a body's outputs or inputs, whether it is such a value. It is empty if none is.
Marks = tuple[bool, ...]


def values_before_a_pole(program: Program, outputs: Marks) -> set[Value]:
    """It follows them into calls and loops. `outputs` has what the caller knows."""
    # A custom derivative's rules have other outputs than the function that they belong to.
    if len(outputs) != len(program.outputs):
        outputs = (any(outputs),) * len(program.outputs)
    found = set(compress(program.outputs, outputs))
    for step in reversed(program.steps):
        if calls.is_call(step.equation) or step.name in (*calls.CONTROL_FLOW, "shard_map"):
            _add_through_bodies(step, found)
        # A sum's last bits are arbitrary anyway.
        elif kinds.is_fusible(step.equation) and step.name != "reduce_sum":
            found.update(_partial_in(step) if found.isdisjoint(step.results) else step.arguments)
    return found


def marks_of(values: list[Value], found: set[Value]) -> Marks:
    return () if found.isdisjoint(values) else tuple(x in found for x in values)


def _partial_in(step: Step) -> list[Value]:
    if step.name in _PARTIAL or (step.name == "integer_pow" and step.params["y"] < 0):
        return step.arguments[1:] if step.name == "div" else step.arguments
    return []


def _add_through_bodies(step: Step, found: set[Value]) -> None:
    if (called := calls.body_of(step.equation)) is not None:
        bodies, arguments = [called], calls.body_arguments(step.equation, step.arguments)
    else:
        bodies, arguments = [*calls.bodies_in(step.params)], step.arguments
    results = marks_of(step.results, found)
    # A branch or a loop's body takes the last of the arguments.
    inputs = {
        x
        for body in bodies
        for x in compress(reversed(arguments), reversed(_inputs_before_a_pole(body, results)))
    }
    found.update(inputs)
    if step.name in ("scan", "while"):
        # A turn reads what the one before it wrote, and that has the same type.
        found.update(x for x in step.results if any(x.aval == y.aval for y in inputs))
    if marks_of(step.results, found) != results:
        _add_through_bodies(step, found)


@_jax_private.cached_while_first_argument_lives
def _inputs_before_a_pole(body: Any, outputs: Marks) -> Marks:
    program = Program(body)
    return marks_of(program.inputs, values_before_a_pole(program, outputs))
