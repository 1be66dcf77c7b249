"""Finds the values in which a rounding error could end as a NaN or an infinity.

The diagonal of `s - u @ u.T` is exactly 0 if both terms are rounded, and else may be negative. A
square root of that must see it rounded as the program says.
"""

from typing import Any

from jax_gpumem._core import calls
from jax_gpumem._core.graph import Program, Value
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


def values_before_a_pole(program: Program) -> set[Value]:
    found: set[Value] = set()
    for step in reversed(program.steps):
        if not kinds.is_fusible(step.equation):
            continue
        is_call = step.name == "jit" or step.name in calls.CUSTOM
        equations = [*kinds.contents(step.equation)] if is_call else [step.equation]
        # A sum's last bits are arbitrary anyway.
        if any(calls.name_of(x) == "reduce_sum" for x in equations):
            continue
        if not found.isdisjoint(step.results):
            found.update(step.arguments)
        elif any(map(_is_partial, equations)):
            found.update(step.arguments[1:] if step.name == "div" else step.arguments)
    return found


def _is_partial(equation: Any) -> bool:
    name = calls.name_of(equation)
    return name in _PARTIAL or (name == "integer_pow" and equation.params["y"] < 0)
