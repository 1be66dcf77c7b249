"""One of JAX's own equations, with what is needed to put ours in its place."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jax_gpumem._accelerate.kinds import Storage
from jax_gpumem._accelerate.program import Program, Step, Value
from jax_gpumem._errors import Obstacle
from jax_gpumem._rules.lowering import signature_of
from jax_gpumem._rules.remark import remark_p
from jax_gpumem._rules.request import Request


@dataclasses.dataclass(frozen=True)
class Candidate:
    program: Program
    storage: Storage
    step: Step
    request: Request

    @property
    def must_gain(self) -> bool:
        """An implementation that is named takes all that it can."""
        return self.request.implementation is None

    @property
    def follower(self) -> Step | None:
        """The result's only user, if that makes one array of it."""
        user = self.storage.only_user(*self.step.results)
        return user if user and len(user.results) == 1 else None

    @property
    def was_left_alone(self) -> bool:
        """By an earlier `accelerate`, which could see the neighbours that its remark now hides."""
        return self.follower is not None and self.follower.equation.primitive is remark_p

    def original(self, *arrays: Any) -> Any:
        return self.step.bind(*arrays)[0]

    def check_parameters(self, *known: str) -> None:
        """Newer versions of JAX add some, such as `reduction_order`."""
        given = (name for name, value in self.step.params.items() if value is not None)
        if not self.step.results[0].aval.sharding.mesh.explicit_axes:
            known += ("out_sharding",)  # A gradient has one on any mesh, where it says nothing.
        if unknown := [name for name in given if name not in known]:
            raise Obstacle(f"only XLA implements {', '.join(unknown)}")

    def with_remark(self, reason: str, function: Callable[..., Any]) -> list[Step]:
        """For a function of JAX's own ops, which `explain` would not list."""
        step = self.step
        signature = signature_of([x.aval for x in step.arguments], [x.aval for x in step.results])
        mark = functools.partial(
            remark_p.bind, request=self.request, reason=reason, signature=signature
        )
        return [dataclasses.replace(step, function=lambda *xs: [mark(function(*xs))])]

    def steps_of(self, function: Callable[..., Any], result: Value | None = None) -> list[Step]:
        """For a function of the same arguments that gives the same result, or else `result`."""
        result = result or self.step.results[0]
        steps, ours = self.program.expansion(self.step, function)
        if steps[-1].results != [ours] or ours.aval != result.aval:
            raise Obstacle(f"ours would not give its type, {result.aval}")
        steps[-1].results = [result]
        return steps
