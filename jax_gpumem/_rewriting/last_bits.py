"""Finds the steps that a kernel and XLA must not both compute, since their last bits may differ.

Were `t` computed twice, `t < 1` could hold of one copy, and `log(1 - t)` be infinite for the other.
"""

import jax.numpy as jnp

from jax_gpumem._core.graph import Program, Step, Value
from jax_gpumem._epilogue.expression import REPRODUCIBLE
from jax_gpumem._rewriting import kinds

# They have no jump, kink or pole, so a small error in an argument stays small.
_SMOOTH = frozenset(
    name
    for kind in (
        "add add_any fmuladd mul neg one_minus_square polynomial square sub",
        "atan cos cosh erf erfc exp exp2 expm1 logistic sin sinh tanh",
        "broadcast_in_dim concatenate dynamic_slice gather pad rev select_n slice split",
        "stop_gradient",
    )
    for name in kind.split()
).union(kinds.VIEWS)


def steps_to_compute_once(program: Program) -> set[Step]:
    """The steps whose last bit may differ, and can reach a comparison, a rounding or a pole."""
    sensitive: set[Value] = set()
    for step in reversed(program.steps):
        # A sum's last bits are arbitrary anyway, and what XLA cannot fuse reads one stored array.
        if step.name == "reduce_sum" or not kinds.is_fusible(step.equation):
            continue
        passes_on = not sensitive.isdisjoint(step.results)
        for place, value in enumerate(step.arguments):
            if _is_float(value) and (passes_on or not _is_smooth(step, place)):
                sensitive.add(value)
    return {x.step for x in sensitive if x.step and x.step.name not in REPRODUCIBLE}


def _is_smooth(step: Step, place: int) -> bool:
    """Whether the step is smooth in its argument at `place`."""
    if step.name == "integer_pow":
        return step.params["y"] >= 0
    if step.name == "convert_element_type":
        return _is_float(*step.results)
    is_listed = step.name in _SMOOTH or (step.name, place) == ("div", 0)
    return is_listed or kinds.is_our_gather(step.equation)


def _is_float(value: Value) -> bool:
    return jnp.issubdtype(value.aval.dtype, jnp.floating)
