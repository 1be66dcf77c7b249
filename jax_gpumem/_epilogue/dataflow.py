"""A jaxpr as a plain graph of values, with its nested calls inlined."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from jax_gpumem._core import calls


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    equation: Any = None
    """What computes it, unless it is an input or a constant."""
    arguments: Sequence["Value"] = ()
    position: int = 0
    """Among its equation's results."""
    constant: Any = None

    @property
    def primitive(self) -> str | None:
        return self.equation and calls.name_of(self.equation)

    def compute(self, arguments: Sequence[Any]) -> Any:
        if self.equation is None:
            return self.constant
        primitive, params = self.equation.primitive, self.equation.params
        with self.equation.ctx.manager:
            results = primitive.bind(*arguments, **primitive.get_bind_params(params))
        return results[self.position] if primitive.multiple_results else results


class Dataflow:
    def __init__(self, jaxpr: Any) -> None:
        self.inputs = [Value(aval) for aval in jaxpr.in_avals]
        self.values = list(self.inputs)
        """Each comes after its arguments."""
        self.inlined: set[str] = set()
        self.outputs = self._inline(jaxpr, self.inputs)

    def evaluate(self, wanted: Sequence[Value], given: dict[Value, Any]) -> list[Any]:
        """Computes no more than `wanted` needs. Custom derivatives are lost."""
        needed = set(wanted)
        for value in reversed(self.values):
            if value in needed:
                needed.update(value.arguments)
        arrays = dict(given)
        for value in (x for x in self.values if x in needed and x not in given):
            arrays[value] = value.compute([arrays[x] for x in value.arguments])
        return [arrays[x] for x in wanted]

    def _inline(self, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, constant in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            known[var] = self._add(Value(var.aval, constant=constant))

        def read(atom: Any) -> Value:
            if isinstance(atom, core.Literal):
                return self._add(Value(atom.aval, constant=atom.val))
            return known[atom]

        for equation in jaxpr.eqns:
            arguments = list(map(read, equation.invars))
            if (body := calls.body_of(equation)) is not None:
                self.inlined.add(calls.name_of(equation))
                results = self._inline(body, calls.body_arguments(equation, arguments))
            else:
                results = [
                    self._add(Value(var.aval, equation, arguments, position))
                    for position, var in enumerate(equation.outvars)
                ]
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add(self, value: Value) -> Value:
        self.values.append(value)
        return value
