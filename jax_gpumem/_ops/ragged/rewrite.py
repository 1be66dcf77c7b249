"""Replaces JAX's ragged product with ours, and a sum of two with one launch."""

import dataclasses
from collections.abc import Callable, Sequence

from jax_gpumem._core.contraction import DEFAULT_PRECISION
from jax_gpumem._core.graph import Program, Step
from jax_gpumem._core.request import Request
from jax_gpumem._ops.ragged.api import general
from jax_gpumem._ops.ragged.forms import Form
from jax_gpumem._ops.ragged.primitive import ragged_p
from jax_gpumem._rewriting.candidate import NUMERICS, Candidate
from jax_gpumem._rewriting.kinds import Storage, behind
from jax_gpumem._rewriting.one_device import on_one_device
from jax_gpumem._rewriting.rewrite import Pattern, ProgramRewrite, Rewrite


def _ragged_dot(candidate: Candidate) -> list[Step]:
    params = candidate.step.params
    candidate.check_parameters("ragged_dot_dimension_numbers", *NUMERICS)
    numerics = {name: params[name] for name in NUMERICS}
    numerics["precision"] = numerics["precision"] or DEFAULT_PRECISION
    numbers = params["ragged_dot_dimension_numbers"]
    return candidate.steps_of(lambda *xs: general(candidate.request, xs, numbers, numerics, {}))


def _join_terms(program: Program, request: Request, storage_now: Callable[[], Storage]) -> None:
    """The gradient of a gate's input is a sum of two products, which is one over both Ks."""
    sums = [x for x in program.steps if _adds_two_products(x) and on_one_device(x, request)]
    if not sums or request.implementation == "pallas":
        return
    storage, replacements = storage_now(), {}
    for total in sums:
        first, second = (x.step for x in total.arguments if x.step)
        are_spared = all(storage.only_user(x) is total for x in total.arguments)
        # A sum of terms takes no epilogue, so it gains only if the sum is stored as it is.
        if are_spared and storage.is_demanded(total.results[0]) and _are_alike(first, second):
            arguments = [*first.arguments[:2], *second.arguments]
            joined = dataclasses.replace(first, arguments=arguments, results=total.results)
            replacements[total] = [joined]
    program.substitute(replacements)


def is_bare_product(step: Step | None) -> bool:
    """Whether `accelerate` made it, and it has ragged rows, one term and no indices."""
    return (
        step is not None
        and step.equation.primitive is ragged_p
        and step.function is None
        and step.params["request"].is_from_accelerate
        and step.params["form"] is not Form.DEPTH
        and len(step.arguments) == 3
    )


def _adds_two_products(step: Step) -> bool:
    is_sum = step.name == "add_any" and step.function is None
    return is_sum and all(is_bare_product(x.step) for x in step.arguments)


def _are_alike(first: Step, second: Step) -> bool:
    def settings(step: Step) -> tuple[object, ...]:
        lhs, rhs, sizes = step.arguments
        return lhs.aval, rhs.aval, behind(sizes, "pvary"), step.params, step.equation.ctx

    return settings(first) == settings(second)


REWRITES: Sequence[Rewrite] = (
    Rewrite(Pattern("ragged_dot_general"), "ragged_dot_general", _ragged_dot),
)
JOIN_TERMS = ProgramRewrite("ragged_dot_general", _join_terms, before_epilogues=True)
