"""Chooses the implementation of one data-movement op."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
from jax.core import ShapedArray

from jax_gpumem._card import Card
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm.support import check_card
from jax_gpumem._options import Implementation
from jax_gpumem._rules.choice import (
    BY_NAME,
    Choice,
    Function,
    check_measured,
    choose,
)
from jax_gpumem._rules.lowering import Site
from jax_gpumem._rules.movement_verdicts import Verdict
from jax_gpumem._rules.request import Request


@dataclasses.dataclass(frozen=True)
class Plan:
    function: Function
    verdict: Verdict
    """What `implementation=None` does with it."""
    remark: str = ""
    """For `explain`, where the op has more than one kernel."""


# Raises an `Obstacle` if that implementation could not run the op, on any card.
Planner = Callable[[Implementation], Plan]


def without_a_kernel(function: Function) -> Plan:
    remark = "an empty array needs no kernel"
    return Plan(function, Verdict(False, remark), remark)


def check_while_tracing(request: Request, operands: Sequence[ShapedArray], plan: Planner) -> None:
    """Refuses what no GPU could run, at the user's own line rather than at lowering."""
    if request.implementation in ("cuda", "pallas"):
        try:
            _check_arrays(operands)
            plan(request.implementation)
        except Obstacle as obstacle:
            request.allow_fallback(obstacle)


def choose_movement(site: Site, xla: Function, plan: Planner) -> Choice:
    def admit(card: Card) -> None:
        check_card(card)
        if site.request.implementation is None:
            check_measured(card)

    def choose_kernel(implementation: Implementation, _: object) -> Choice:
        _check_arrays((*site.operands, *site.results))
        planned, reason = plan(implementation), BY_NAME
        if site.request.implementation is None:
            reason = planned.verdict.reason
            if not planned.verdict.use_kernel:
                raise Obstacle(reason)
        reason = "; ".join(filter(None, (reason, planned.remark)))
        return Choice(implementation, reason, planned.function)

    return choose(site.request, site.target, xla, admit, choose_kernel)


def _check_arrays(arrays: Sequence[ShapedArray]) -> None:
    for array in arrays:
        if not all(isinstance(size, int) for size in array.shape):
            raise Obstacle(f"the shape {array.shape} is symbolic")
        opaque = jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
        if opaque or jax.dtypes.itemsize_bits(array.dtype) < 8:
            raise Obstacle(f"the elements of {array.dtype} are not plain whole bytes")
