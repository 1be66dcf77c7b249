"""Replaces JAX's own products and row scatter-adds by ours, one at a time."""

import dataclasses
from collections.abc import Callable

from jax_gpumem._accelerate import indexing, products
from jax_gpumem._accelerate.candidate import Candidate
from jax_gpumem._accelerate.kinds import Storage
from jax_gpumem._accelerate.program import Program, Step
from jax_gpumem._accelerate.shared_operands import products_tied_to_xla
from jax_gpumem._errors import Obstacle, UnsupportedError
from jax_gpumem._rules.request import Request

# By JAX's primitive: our op, and what makes its steps. That gives None for a use that is not ours
# to take, and raises an `Obstacle` where `explain` should say why it was not taken.
_RULES: dict[str, tuple[str, Callable[[Candidate], list[Step] | None]]] = {
    "dot_general": ("dot_general", products.dot),
    "ragged_dot_general": ("ragged_dot_general", products.ragged_dot),
    "conv_general_dilated": ("conv_general_dilated", products.convolution),
    "scatter-add": ("scatter_reduce", indexing.scatter_add),
    "gather": ("take", indexing.gather),
}


def replace_ops(program: Program, storage: Storage) -> None:
    replacements, tied = {}, products_tied_to_xla(program)
    for step in (step for step in program.steps if step.name in _RULES):
        (op, rule), result = _RULES[step.name], step.results[0].aval
        avals = [x.aval for x in (*step.arguments, *step.results)]
        # Newer JAX rewrites unreduced values before lowering, by rules private to each primitive.
        if any(x.sharding.spec.unreduced for x in avals) or 0 in result.shape:
            continue
        request = dataclasses.replace(Request.of(op, None), plain_dtype=result.dtype)
        candidate = Candidate(program, storage, step, request)
        if candidate.was_left_alone:
            continue
        try:
            if step in tied and candidate.must_gain:
                raise Obstacle("it shares an operand with a product whose shardings disagree")
            steps = rule(candidate)
            if steps and request.implementation == "xla":
                raise Obstacle('the options name "xla"')
        except (Obstacle, UnsupportedError) as obstacle:
            reason = f"accelerate left it alone, because {obstacle}"
            steps = candidate.with_remark(reason, candidate.original)
        else:
            if steps and step.name == "scatter-add":  # Ours clips or drops an index unseen.
                steps.insert(0, program.unused_copy(step))
        if steps:
            replacements[step] = steps
    program.substitute(replacements)
