"""The stage before differentiation, which applies the families' early rewrites."""

import dataclasses
from typing import Any

from jax.extend import core

from jax_gpumem import _jax_private
from jax_gpumem._accelerate.moving_in import Mover, fixed_arguments
from jax_gpumem._accelerate.opened_program import OpenedProgram
from jax_gpumem._accelerate.replacement import early_matches, replace_early
from jax_gpumem._accelerate.rewriting import Origins, Rewriter, has_bodies
from jax_gpumem._accelerate.selection import Selection
from jax_gpumem._core import calls
from jax_gpumem._core.graph import Program, Step, in_order
from jax_gpumem._options import replace_options
from jax_gpumem._rewriting.kinds import Storage
from jax_gpumem._rewriting.reading import is_readable
from jax_gpumem._rewriting.rewrite import every_early_rewrite


@dataclasses.dataclass(frozen=True)
class EarlyRewriter(Rewriter):
    """Whatever holds no match stays as it is, and is not traced again."""

    def rewritten(self, jaxpr: Any) -> Any:
        return jaxpr if _wanted_inputs(jaxpr, self.selection) is None else super().rewritten(jaxpr)

    def run(self, jaxpr: Any, origins: Origins, *arrays: Any) -> list[Any]:
        if _wanted_inputs(jaxpr, self.selection) is None:
            return core.jaxpr_as_fun(jaxpr)(*arrays)
        program = OpenedProgram(jaxpr)
        storage, mover, moved = _storage(program), Mover(program), {}
        with replace_options(self.options):
            for turn in sorted({x.turn for x in every_early_rewrite()}):
                rewrites = [x for x in every_early_rewrite() if x.turn == turn]
                replace_early(rewrites, program, _storage(program), self.selection)
        for step in program.steps:
            wanted = None if step.function else _wanted_arguments(step, self.selection)
            if wanted is not None:
                *_, new = moved[step] = mover.with_formulas(step, wanted)
                new.function = self._with_bodies_rewritten(new, storage, before_a_pole=set())
        program.substitute(moved)
        program.close_calls()
        return program(*arrays)


@_jax_private.cached_while_first_argument_lives
def _wanted_inputs(jaxpr: Any, selection: Selection) -> frozenset[int] | None:
    """None if it holds no match. Otherwise the inputs that a match would like as formulas."""
    program = OpenedProgram(jaxpr)
    matches = early_matches(every_early_rewrite(), program, _storage(program), selection)
    found = [x.wanted for x in matches]
    for step in program.steps:
        if (wanted := _wanted_arguments(step, selection)) is not None:
            found.append([*fixed_arguments(step, wanted).values()])
    if not found:
        return None

    def is_leaf(value: Any) -> bool:
        return not (value.step and is_readable(value.step))

    values = {x for each in found for x in each}
    steps = in_order([x.step for x in values if x.step and not is_leaf(x)], is_leaf)
    values.update(x for step in steps for x in step.arguments)
    return frozenset(place for place, x in enumerate(program.inputs) if x in values)


def _wanted_arguments(step: Step, selection: Selection) -> frozenset[int] | None:
    bodies = calls.bodies_in(step.params) if has_bodies(step) else ()
    each = (_wanted_inputs(body, selection.within(step)) for body in bodies)
    found = [x for x in each if x is not None]
    return frozenset().union(*found) if found else None


def _storage(program: Program) -> Storage:
    return Storage(program, unstored_inputs=set(), fp8=set())
