"""Replaces JAX's own ops by ours, wherever a family's pattern matches."""

import dataclasses

from jax_gpumem._accelerate.shared_operands import products_tied_to_xla
from jax_gpumem._core.graph import Program, Step
from jax_gpumem._core.request import Request
from jax_gpumem._errors import Obstacle, UnsupportedError
from jax_gpumem._rewriting.candidate import Candidate
from jax_gpumem._rewriting.kinds import Storage
from jax_gpumem._rewriting.rewrite import Rewrite, every_rewrite


def replace_ops(program: Program, storage: Storage) -> None:
    replacements, taken, tied = {}, set[Step](), products_tied_to_xla(program)
    for rewrite in every_rewrite():
        for last in program.steps:
            steps = rewrite.pattern.match(last, storage)
            if not steps or not taken.isdisjoint(steps) or any(map(_is_out_of_reach, steps)):
                continue
            request = Request.of(rewrite.op, None)
            request = dataclasses.replace(request, plain_dtype=last.results[0].aval.dtype)
            if new := _replacement(rewrite, Candidate(program, storage, steps, request), tied):
                replacements[steps[0]] = new
                taken.update(steps)
    program.substitute(replacements)


def _is_out_of_reach(step: Step) -> bool:
    # Newer JAX rewrites unreduced values before lowering, by rules private to each primitive.
    is_unreduced = any(x.aval.sharding.spec.unreduced for x in (*step.arguments, *step.results))
    return is_unreduced or 0 in step.results[0].aval.shape


def _replacement(rewrite: Rewrite, candidate: Candidate, tied: set[Step]) -> list[Step] | None:
    if candidate.was_left_alone:
        return None
    try:
        if candidate.must_gain and tied.intersection(candidate.steps):
            raise Obstacle("it shares an operand with a product whose shardings disagree")
        steps = rewrite.replace(candidate)
        if steps and candidate.request.implementation == "xla":
            raise Obstacle('the options name "xla"')
    except (Obstacle, UnsupportedError) as obstacle:
        if len(candidate.steps) > 1:
            return None
        return candidate.with_remark(f"accelerate left it alone, because {obstacle}")
    return steps
