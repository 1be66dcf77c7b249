"""The primitive for the products of one `lhs` with each of several weights.

Only `accelerate` binds it. Every transformation takes it apart into the products that it came from.
"""

import dataclasses
import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import batching, partial_eval

from jax_gpumem._core.derivatives import differentiate_as
from jax_gpumem._core.request import Request
from jax_gpumem._core.unused_results import drop_unused_results
from jax_gpumem._ops.dense.primitive import dot_p

# It has a result for each operand after the first, and the parameters of `dot_p`.
siblings_p = core.Primitive("gpumem_siblings")
siblings_p.multiple_results = True


def separately(lhs: jax.Array, *weights: jax.Array, **params: Any) -> list[jax.Array]:
    return [dot_p.bind(lhs, x, **_of_one(**params)) for x in weights]


def _of_one(request: Request, **params: Any) -> dict[str, Any]:
    """The parameters that each product had."""
    return params | {"request": dataclasses.replace(request, op="dot_general")}


def _partial_eval(trace: Any, *tracers: Any, **params: Any) -> Any:
    """A product of known operands must stay known, or a linear function would not seem so."""
    if tracers[0].is_known() and len({x.is_known() for x in tracers[1:]}) > 1:
        with core.set_current_trace(trace):
            return separately(*tracers, **params)
    return trace.default_process_primitive(siblings_p, tracers, params)


def _batch(
    axis_data: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
) -> tuple[list[jax.Array], list[int | None]]:
    if all(axis is None for axis in axes):
        return siblings_p.bind(*operands, **params), [None] * len(operands[1:])
    batch = functools.partial(batching.fancy_primitive_batchers[dot_p], **_of_one(**params))
    (lhs, *weights), (first, *others) = operands, axes
    found = [batch(axis_data, (lhs, x), (first, y)) for x, y in zip(weights, others, strict=True)]
    return [x for x, _ in found], [axis for _, axis in found]


def _without_unused(used: list[bool], equation: core.JaxprEqn) -> core.JaxprEqn:
    rows, *weights = equation.invars
    invars, outvars = [rows, *compress(weights, used)], [*compress(equation.outvars, used)]
    return equation.replace(invars=invars, outvars=outvars)


differentiate_as(siblings_p, separately)
partial_eval.custom_partial_eval_rules[siblings_p] = _partial_eval
drop_unused_results(_without_unused, siblings_p)
batching.fancy_primitive_batchers[siblings_p] = _batch
