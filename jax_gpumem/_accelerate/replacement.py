"""Replaces JAX's own ops by ours, wherever a family's pattern matches."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax_gpumem._accelerate.selection import Selection
from jax_gpumem._accelerate.shared_operands import move_shared_operands, products_tied_to_xla
from jax_gpumem._core.graph import Program, Step, Value
from jax_gpumem._core.request import Request
from jax_gpumem._errors import Obstacle, UnsupportedError
from jax_gpumem._rewriting.candidate import Candidate, has_remark, views_after
from jax_gpumem._rewriting.kinds import Storage, is_unreduced
from jax_gpumem._rewriting.rewrite import EarlyRewrite, Rewrite, every_rewrite


class EarlyMatch(NamedTuple):
    rewrite: EarlyRewrite
    step: Step
    wanted: list[Value]


def replace_ops(program: Program, storage: Storage, selection: Selection) -> None:
    replacements, taken, tied = {}, set[Step](), products_tied_to_xla(program)
    for rewrite in every_rewrite():
        for last in program.steps:
            steps = rewrite.pattern.match(last, storage)
            if not steps or not taken.isdisjoint(steps) or any(map(_is_out_of_reach, steps)):
                continue
            if not all(selection.allows(rewrite.op, step) for step in steps):
                continue
            candidate = _candidate(rewrite.op, steps, program, storage, selection)
            if new := _replacement(rewrite, candidate, tied):
                replacements[steps[0]] = new
                taken.update(steps)
    program.substitute(replacements)
    move_shared_operands(program)


def early_matches(
    rewrites: Sequence[EarlyRewrite], program: Program, storage: Storage, selection: Selection
) -> Iterator[EarlyMatch]:
    for step in program.steps:
        name = step.name
        for rewrite in (x for x in rewrites if x.name == name and selection.allows(x.op, step)):
            wanted = rewrite.find(step, storage)
            if wanted is None or _is_out_of_reach(step):
                continue
            if not has_remark(rewrite.remarked(step, storage), rewrite.op, storage):
                yield EarlyMatch(rewrite, step, wanted)


def replace_early(
    rewrites: Sequence[EarlyRewrite], program: Program, storage: Storage, selection: Selection
) -> None:
    replacements = {}
    for rewrite, step, _ in early_matches(rewrites, program, storage, selection):
        candidate = _candidate(rewrite.op, [step], program, storage, selection)
        try:
            steps = _replace(rewrite, candidate)
        except (Obstacle, UnsupportedError) as obstacle:
            # After the views, so that the later stage can still take them with the step.
            remarked = rewrite.remarked(step, storage)
            last = [remarked, *views_after(remarked, storage)][-1]
            last.function = _marked(last, candidate.remark(_left_alone(obstacle)))
            continue
        if steps:
            replacements[step] = steps
            # The next match may read this one's result, and must not see the old steps behind it.
            for new in steps:
                for value in new.results:
                    value.step = new
    program.substitute(replacements)


def _left_alone(error: Exception) -> str:
    """An `UnsupportedError` adds advice for the caller of an op, which does not apply here."""
    cause = error._obstacle if isinstance(error, UnsupportedError) else None
    return f"accelerate left it alone, because {cause or error}"


def _is_out_of_reach(step: Step) -> bool:
    return is_unreduced(step) or 0 in step.results[0].aval.shape


def _candidate(
    op: str, steps: list[Step], program: Program, storage: Storage, selection: Selection
) -> Candidate:
    request = dataclasses.replace(Request.of(op, None), plain_dtype=steps[-1].results[0].aval.dtype)
    return Candidate(program, storage, steps, request, selection.allows_scope_of)


def _replacement(rewrite: Rewrite, candidate: Candidate, tied: set[Step]) -> list[Step] | None:
    if candidate.was_left_alone:
        return None
    try:
        if candidate.must_gain and tied.intersection(candidate.steps):
            raise Obstacle("it shares an operand with a product whose shardings disagree")
        return _replace(rewrite, candidate)
    except (Obstacle, UnsupportedError) as obstacle:
        if rewrite.pattern.arguments:  # A smaller pattern may yet take its steps.
            return None
        return candidate.with_remark(_left_alone(obstacle))


def _replace(rewrite: Rewrite | EarlyRewrite, candidate: Candidate) -> list[Step] | None:
    steps = rewrite.replace(candidate)
    if steps and candidate.request.implementation == "xla":
        raise Obstacle('the options name "xla"')
    return steps


def _marked(step: Step, mark: Callable[[Any], Any]) -> Callable[..., list[Any]]:
    def function(*arrays: Any) -> list[Any]:
        first, *others = step.bind(*arrays)
        return [mark(first), *others]

    return function
