"""Lets an op skip the work for results that nothing reads."""

from collections.abc import Callable
from typing import Any

from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import partial_eval


def drop_unused_results(
    narrowed: Callable[[list[bool], JaxprEqn], JaxprEqn], *primitives: Primitive
) -> None:
    """`narrowed` is told which results are used, at least one, and gives the equation to keep."""

    def rule(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
        equation = rest[-1]  # JAX 0.12 passes another argument before it.
        kept = narrowed(used, equation) if any(used) else None
        read = set(map(id, kept.invars)) if kept else set()
        return [id(x) in read for x in equation.invars], kept

    for primitive in primitives:
        partial_eval.dce_rules[primitive] = rule
