"""Steps of JAX's own that matched a pattern, with what is needed to put ours in their place."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax_gpumem._core.graph import Program, Step
from jax_gpumem._core.op import signature_of
from jax_gpumem._core.remark import remark_p
from jax_gpumem._core.request import Request
from jax_gpumem._errors import Obstacle
from jax_gpumem._rewriting.kinds import Storage

# The parameters that JAX's products and convolutions share.
NUMERICS = ("precision", "preferred_element_type")


@dataclasses.dataclass(frozen=True)
class Candidate:
    program: Program
    storage: Storage
    steps: Sequence[Step]
    """Each comes after those that it reads."""
    request: Request

    @property
    def step(self) -> Step:
        """The first of the steps."""
        return self.steps[0]

    @property
    def must_gain(self) -> bool:
        """Whether ours must be faster. A named implementation takes all that it can."""
        return self.request.implementation is None

    @property
    def follower(self) -> Step | None:
        """The result's only user, if that makes one array of it."""
        user = self.storage.only_user(self.steps[-1].results[0])
        return user if user and len(user.results) == 1 else None

    @property
    def was_left_alone(self) -> bool:
        """Whether an earlier `accelerate` declined. Its remark now hides the neighbours."""
        return self.follower is not None and self.follower.equation.primitive is remark_p

    def original(self, *arrays: Any) -> Any:
        return self.step.bind(*arrays)[0]

    def check_parameters(self, *known: str) -> None:
        """Declines if another is set. Newer versions of JAX add some, such as `reduction_order`."""
        given = (name for name, value in self.step.params.items() if value is not None)
        if not self.step.results[0].aval.sharding.mesh.explicit_axes:
            known += ("out_sharding",)  # A gradient has one on any mesh, where it says nothing.
        if unknown := [name for name in given if name not in known]:
            raise Obstacle(f"only XLA implements {', '.join(unknown)}")

    def with_remark(self, reason: str) -> list[Step]:
        """The step as it is, for `explain` to list."""
        step = self.step
        signature = signature_of([x.aval for x in step.arguments], [x.aval for x in step.results])
        mark = functools.partial(
            remark_p.bind, request=self.request, reason=reason, signature=signature
        )
        return [dataclasses.replace(step, function=lambda *xs: [mark(self.original(*xs))])]

    def steps_of(self, function: Callable[..., Any]) -> list[Step]:
        """`function` takes what the steps read from outside, and gives the last one's result."""
        inside, (result,) = {x for step in self.steps for x in step.results}, self.steps[-1].results
        arguments = [x for step in self.steps for x in step.arguments if x not in inside]
        steps, ours = self.program.expansion(self.step, function, arguments)
        if steps[-1].results != [ours] or ours.aval != result.aval:
            raise Obstacle(f"ours would not give its type, {result.aval}")
        steps[-1].results = [result]
        return steps
