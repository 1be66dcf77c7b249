"""A graph whose calls are inlined only to be looked into."""

from typing import Any, NamedTuple

from jax_gpumem._core.graph import Program, Step, Value
from jax_gpumem._rewriting import kinds


class _Call(NamedTuple):
    step: Step
    contents: list[Step]


class OpenedProgram(Program):
    def __init__(self, jaxpr: Any) -> None:
        self._calls: list[_Call] = []
        """Each comes after those within it."""
        super().__init__(jaxpr, kinds.is_opened)

    def close_calls(self) -> None:
        """Restores each call that is still whole, and with it its custom rule or its cache."""
        users, closed = self.users(), dict[Step, list[Step]]()
        places = {step: place for place, step in enumerate(self._in_order({*self._order}))}
        for call, contents in reversed(self._calls):
            if not contents or contents[0] in closed:
                continue
            inside, results = {*contents}, {*call.results}
            values = [x for step in contents for x in step.results]
            is_changed = any(x.step not in inside or x.step.function for x in values if x.step)
            is_read = any(y not in inside for x in values if x not in results for y in users[x])
            if is_changed or is_read:
                continue
            # A rewrite may need one of its steps before all its arguments are there.
            start = min(places.get(step, len(places)) for step in contents)
            if any(places.get(x.step, -1) >= start for x in call.arguments if x.step):
                continue
            # A call may return an argument, a constant, or one value twice.
            call.results = [
                x if x.step in inside and x not in call.results[:place] else Value(x.aval)
                for place, x in enumerate(call.results)
            ]
            closed |= {step: [call] if step is contents[0] else [] for step in contents}
            if inside <= self._unused:
                self._unused.add(call)
            self._unused -= inside
            self._first_sources |= dict.fromkeys(call.results, call)
        self.substitute(closed)

    def _inline(self, call: Step, steps: list[Step]) -> list[Value]:
        first = len(steps)
        call.results = super()._inline(call, steps)
        if steps is self._order:
            self._calls.append(_Call(call, steps[first:]))
        return call.results
