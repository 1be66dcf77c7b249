"""Moves the steps that make a large array from small ones into the loop or the call that reads it.

A mask that is built once, outside the layers, then shows its formula to the rewrites within.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterable
from typing import Any

import jax
from jax.extend import core

from jax_gpumem._core import jax_private
from jax_gpumem._core.graph import Step, Value
from jax_gpumem._rewriting import constants, kinds
from jax_gpumem._rewriting.reading import MAX_DEPTH, is_plain, is_readable

_BY_ARGUMENT = ("donated_invars", "in_layouts", "in_shardings", "prevent_cse")


def fixed_arguments(step: Step) -> list[Value]:
    """The first arguments, as far as the body gets them as they are and they can be exchanged."""
    if step.name == "scan":
        return step.arguments[: jax_private.scan_constants(step.params)]
    is_checkpoint = step.equation.primitive.name == "remat2"
    return step.arguments if is_checkpoint or kinds.is_plain_jit(step.equation) else []


class Mover:
    """Layers that share a body and a mask share their new body too."""

    def __init__(self) -> None:
        self._bodies: dict[Any, Any] = {}

    def with_formulas(self, step: Step, wanted: Collection[int]) -> Step:
        """The step, with small sources in the place of those wanted arguments that have any."""
        fixed = fixed_arguments(step)
        found = {place: _sources(x) for place, x in enumerate(fixed) if place in wanted}
        moved = {place: fixed[place] for place, x in found.items() if x is not None}
        if not moved:
            return step
        sources = _union(found[place] or [] for place in moved)
        kept = [place for place in range(len(step.arguments)) if place not in moved]
        if (key := (body := step.params["jaxpr"], *moved.items())) not in self._bodies:
            self._bodies[key] = _body(body, sources, moved, kept)
        params = step.params | {"jaxpr": self._bodies[key]}
        if step.name == "scan":
            params = jax_private.with_scan_constants(params, len(fixed) - len(moved) + len(sources))
        for name in (x for x in _BY_ARGUMENT if isinstance(params.get(x), tuple)):
            like = [min(moved)] * len(sources)
            params[name] = tuple(params[name][place] for place in (*like, *kept))
        arguments = [*sources, *(step.arguments[place] for place in kept)]
        equation = step.equation.replace(params=params)
        return dataclasses.replace(step, equation=equation, arguments=arguments)


def _sources(large: Value) -> list[Value] | None:
    """Smaller arrays, from which elementwise steps and views make it. None if there are none."""

    @functools.cache
    def behind(value: Value, depth: int) -> list[Value] | None:
        value = _made(value)
        if _is_literal(value):
            return []
        if value.step and is_readable(value.step) and depth < MAX_DEPTH:
            each = [behind(x, depth + 1) for x in value.arguments]
            if None not in each:
                return _union(filter(None, each))
        return [value] if is_plain(value) and _bytes(value) < _bytes(large) else None

    return behind(large, 0) if is_plain(large) else None


def _body(body: Any, sources: list[Value], moved: dict[int, Value], kept: list[int]) -> Any:
    def function(*arrays: Any) -> list[Any]:
        given = dict(zip(sources, arrays, strict=False))

        @functools.cache
        def compute(value: Value) -> Any:
            value = _made(value)
            return (
                given[value] if value in given else value.compute([*map(compute, value.arguments)])
            )

        inputs = dict(zip(kept, arrays[len(sources) :], strict=True))
        inputs |= {place: compute(x) for place, x in moved.items()}
        return core.jaxpr_as_fun(body)(*(inputs[place] for place in sorted(inputs)))

    return jax.make_jaxpr(function)(*(x.aval for x in sources), *(body.in_avals[x] for x in kept))


def _made(value: Value) -> Value:
    computed = None if value.step else constants.as_computed(value)
    return computed if computed and computed.aval == value.aval else value


def _is_literal(value: Value) -> bool:
    return value.constant is not None and not (
        value.aval.shape or isinstance(value.constant, jax.Array)
    )


def _bytes(value: Value) -> int:
    return value.aval.size * value.aval.dtype.itemsize


def _union(lists: Iterable[list[Value]]) -> list[Value]:
    return [*dict.fromkeys(x for values in lists for x in values)]
