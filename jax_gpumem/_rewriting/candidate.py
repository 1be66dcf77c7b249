"""Steps of JAX's own that matched a pattern, with what is needed to put ours in their place."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax_gpumem import _jax_private
from jax_gpumem._card import HOPPER, Card
from jax_gpumem._core.arithmetic import flops_per_element
from jax_gpumem._core.graph import Program, Step, Value
from jax_gpumem._core.op import signature_of
from jax_gpumem._core.remark import remark_p
from jax_gpumem._core.request import Request
from jax_gpumem._errors import Obstacle, UnsupportedError
from jax_gpumem._rewriting.kinds import VIEWS, Storage

# The parameters that JAX's products and convolutions share.
NUMERICS = ("precision", "preferred_element_type")


@dataclasses.dataclass(frozen=True)
class Candidate:
    program: Program
    storage: Storage
    steps: Sequence[Step]
    """Each comes after those that it reads."""
    request: Request
    may_take: Callable[[Step], bool] = lambda _: True
    """Whether the caller's choice of scopes lets it replace a step beside these."""

    @property
    def step(self) -> Step:
        """The first of the steps."""
        return self.steps[0]

    @property
    def must_gain(self) -> bool:
        """Whether ours must be faster. A named implementation takes all that it can."""
        return self.request.implementation is None

    @property
    def was_left_alone(self) -> bool:
        """Whether an earlier `accelerate` declined. Its remark now hides the neighbours."""
        return has_remark(self.steps[-1], self.request.op, self.storage)

    def original(self, *arrays: Any) -> Any:
        return self.step.bind(*arrays)[0]

    def check_parameters(self, *known: str, step: Step | None = None) -> None:
        """Declines if another is set. Newer versions of JAX add some, such as `reduction_order`."""
        step = step or self.step
        given = (name for name, value in step.params.items() if value is not None)
        if not step.results[0].aval.sharding.mesh.explicit_axes:
            known += ("out_sharding",)  # A gradient has one on any mesh, where it says nothing.
        if unknown := [name for name in given if name not in known]:
            raise Obstacle(f"only XLA implements {', '.join(unknown)}")

    def remark(self, reason: str) -> Callable[..., Any]:
        """An identity for the step's result, which has `explain` list the step."""
        step = self.step
        signature = signature_of([x.aval for x in step.arguments], [x.aval for x in step.results])
        return functools.partial(
            remark_p.bind, request=self.request, reason=reason, signature=signature
        )

    def with_remark(self, reason: str) -> list[Step]:
        """The step as it is, for `explain` to list."""
        flops = flops_per_element(self.step.equation)
        mark = functools.partial(self.remark(reason), flops_per_element=flops)
        return [dataclasses.replace(self.step, function=lambda *xs: [mark(self.original(*xs))])]

    def steps_of(self, function: Callable[..., Any]) -> list[Step]:
        """`function` takes what the steps read from outside, and gives the last one's result."""
        inside, (result,) = {x for step in self.steps for x in step.results}, self.steps[-1].results
        arguments = [x for step in self.steps for x in step.arguments if x not in inside]
        return self.steps_giving([result], function, arguments)

    def steps_giving(
        self, results: Sequence[Value], function: Callable[..., Any], arguments: Sequence[Value]
    ) -> list[Step]:
        """Those of `function`, which must compute each of its results, and return it only once."""
        steps, ours = self.program.expansion(self.step, function, arguments)
        theirs = dict(zip(ours, results, strict=True))
        for new, old in theirs.items():
            if new.step not in steps or new.aval != old.aval:
                raise Obstacle(f"ours would not give its type, {old.aval}")
        for step in steps:
            step.arguments = [theirs.get(x, x) for x in step.arguments]
            step.results = [theirs.get(x, x) for x in step.results]
        return steps


def card_of(request: Request) -> Card | None:
    """The card that the program will most likely run on. Only the lowering knows for sure."""
    return request.card or (Card.present() if _jax_private.has_started_backends() else None)


def may_run_on_hopper(request: Request) -> bool:
    """Before JAX has looked for its devices, any card is possible."""
    card = card_of(request)
    return card.compute_capability == HOPPER if card else not _jax_private.has_started_backends()


@contextlib.contextmanager
def declining_if_unshardable(values: Sequence[Value]) -> Iterator[None]:
    """For tracing new steps of those values. On Explicit axes, JAX may refuse even a reshape."""
    try:
        yield
    except (Obstacle, UnsupportedError):
        raise
    except Exception as error:  # JAX's errors for this have no public class.
        if not any(x.aval.sharding.mesh.explicit_axes for x in values):
            raise
        raise Obstacle("its shardings do not fit the axes that our op has") from error


def views_after(step: Step, storage: Storage) -> list[Step]:
    """The views and remarks that follow its first result, each as the only user of the last."""
    user = storage.only_user(step.results[0])
    if user is None or not (user.name in VIEWS or user.equation.primitive is remark_p):
        return []
    return [user, *views_after(user, storage)]


def has_remark(step: Step, op: str, storage: Storage) -> bool:
    remarks = (x for x in views_after(step, storage) if x.equation.primitive is remark_p)
    return any(x.params["request"].op == op for x in remarks)
