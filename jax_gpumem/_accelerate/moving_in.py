"""Moves the making of a large array from small ones into the loop or the call that reads it.

A mask that is built once, outside the layers, then shows its formula to the rewrites within.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.extend import core

from jax_gpumem import _jax_private
from jax_gpumem._accelerate.recipe import Recipe, recipe_for
from jax_gpumem._core.graph import Program, Step, Value
from jax_gpumem._rewriting import kinds

_BY_ARGUMENT = ("donated_invars", "in_layouts", "in_shardings", "prevent_cse")

# By the number of the body's input that each makes.
_Recipes = dict[int, Recipe]


def fixed_arguments(step: Step, inputs: Collection[int]) -> dict[int, Value]:
    """The arguments that become those inputs of its body unchanged, and can be exchanged."""
    return {i: step.arguments[place] for i, place in enumerate(_fixed(step)) if i in inputs}


class Mover:
    """Layers that share a body and a mask share their new body too."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._recipes: dict[Value, Recipe | None] = {}
        self._bodies: dict[Any, Any] = {}

    def with_formulas(self, step: Step, wanted: Collection[int]) -> list[Step]:
        """The last is the step, with ingredients in the place of those wanted inputs that have any.

        The ingredients come first among its body's inputs.
        """
        steps, fixed = list[Step](), fixed_arguments(step, wanted)
        for value in (x for x in fixed.values() if x not in self._recipes):
            self._recipes[value] = recipe = recipe_for(value, step, self._program)
            steps += recipe.preparation if recipe else []
        recipes = {i: recipe for i, x in fixed.items() if (recipe := self._recipes[x])}
        if not recipes:
            return [step]
        first = _fixed(step).start
        inputs = _exchanged(step.arguments[first:], recipes, lambda x, _: x.ingredients)
        if step.name == "shard_map":
            params = _shard_map_params(step, recipes, inputs)
        else:
            params = self._params(step, recipes, len(inputs) + first - len(step.arguments))
        equation, arguments = step.equation.replace(params=params), step.arguments[:first] + inputs
        return [*steps, dataclasses.replace(step, equation=equation, arguments=arguments)]

    def _params(self, step: Step, recipes: _Recipes, added: int) -> dict[str, Any]:
        params = dict(step.params)
        if step.name == "cond":
            params["branches"] = tuple(self._body(x, recipes) for x in params["branches"])
        elif step.name == "while":
            params["body_jaxpr"] = self._body(params["body_jaxpr"], recipes)
            params["body_nconsts"] += added
        else:
            params["jaxpr"] = self._body(params["jaxpr"], recipes)
        if step.name == "scan":
            params = _jax_private.with_scan_constants(params, len(_fixed(step)) + added)
        for name in (x for x in _BY_ARGUMENT if isinstance(params.get(x), tuple)):
            each = _exchanged(params[name], recipes, lambda x, old: [old] * len(x.ingredients))
            params[name] = tuple(each)
        return params

    def _body(self, body: Any, recipes: _Recipes) -> Any:
        def function(*arrays: Any) -> list[Any]:
            return core.jaxpr_as_fun(body)(*_inputs(body, recipes, arrays, specs=None))

        if (key := (body, *recipes.items())) not in self._bodies:
            types = _exchanged(body.in_avals, recipes, lambda x, _: [y.aval for y in x.ingredients])
            self._bodies[key] = jax.make_jaxpr(function)(*types)
        return self._bodies[key]


def _fixed(step: Step) -> range:
    """The places of the arguments that are its body's first inputs, in every round."""
    if step.name == "scan":
        return range(_jax_private.scan_constants(step.params))
    if step.name == "while":
        first = step.params["cond_nconsts"]
        return range(first, first + step.params["body_nconsts"])
    if step.name == "cond":
        return range(1, len(step.arguments))
    name = step.equation.primitive.name
    is_call = name in ("remat2", "shard_map") or kinds.is_plain_jit(step.equation)
    return range(len(step.arguments) * is_call)


def _shard_map_params(step: Step, recipes: _Recipes, inputs: Sequence[Value]) -> dict[str, Any]:
    """Its body can be traced only from within, where the mesh's axes are bound."""
    primitive, body, specs = step.equation.primitive, step.params["jaxpr"], step.params["in_specs"]
    (run,) = primitive.get_bind_params(step.params)["subfuns"]

    def whole(*arrays: Any) -> list[Any]:
        return step.bind(
            *arrays,
            subfuns=(lambda *blocks: run(*_inputs(body, recipes, blocks, specs)),),
            in_specs=tuple(_exchanged(specs, recipes, Recipe.specs_of_ingredients)),
            debug_info=body.debug_info.with_unknown_names(),
        )

    with step.context():
        return jax.make_jaxpr(whole)(*(x.aval for x in inputs)).eqns[-1].params


def _exchanged(
    items: Sequence[Any], recipes: _Recipes, new: Callable[[Recipe, Any], Sequence[Any]]
) -> list[Any]:
    """From an item for each input of the old body, one for each of the new."""
    first = [x for i, recipe in recipes.items() for x in new(recipe, items[i])]
    return first + [x for i, x in enumerate(items) if i not in recipes]


def _inputs(body: Any, recipes: _Recipes, arrays: Sequence[Any], specs: Any) -> list[Any]:
    """The old body's inputs, from the new one's. A `shard_map` has `specs`."""
    given = iter(arrays)
    made = {
        i: x.make([next(given) for _ in x.ingredients], body.in_avals[i], specs and specs[i])
        for i, x in recipes.items()
    }
    return [made[i] if i in made else next(given) for i in range(len(body.in_avals))]
