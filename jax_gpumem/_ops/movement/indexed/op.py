"""The records of the indexed ops."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jax_gpumem._core.choice import Choice
from jax_gpumem._core.define import define
from jax_gpumem._core.kernel_op import Plan
from jax_gpumem._core.op import Op, Site
from jax_gpumem._core.partition.factors import Factors
from jax_gpumem._core.request import Request
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.movement.indexed import axes, plans, primitives, rewrite
from jax_gpumem._ops.movement.indexed.one_hot import as_select, one_hot_p
from jax_gpumem._ops.movement.op import MovementOp
from jax_gpumem._options import Implementation
from jax_gpumem._rewriting.rewrite import Rewrite


class _Indexed(MovementOp):
    def __init__(
        self,
        call: primitives.Indexed,
        plan: Callable[..., Plan | None],
        axes: Callable[..., Factors],
        *rewrites: Rewrite,
    ) -> None:
        self.primitive, self._xla, self._plan = call.primitive, call.xla, plan
        self.axes, self.rewrites, self.checked_steps = axes, rewrites, self.reference

    def reference(self, *operands: jax.Array, request: Request, **params: Any) -> jax.Array:
        return self._xla(*operands, **params)

    def plan_for_any_card(self, site: Site, implementation: Implementation) -> Plan | None:
        if implementation == "pallas":
            raise Obstacle("there is no Pallas kernel for indexing")
        return self._plan(*site.operands, *site.results, **site.params)


class _OneHot(Op):
    primitive = one_hot_p
    axes = staticmethod(axes.one_hot_axes)

    def choose(self, site: Site) -> Choice:
        if site.request.implementation == "xla":
            scatter = functools.partial(lax.scatter_add, **site.params)
            return Choice("xla", "it stays a scatter", scatter)
        reason = "it fills one element of each row, so accelerate made it a select, which fuses"
        return Choice("xla", reason, functools.partial(as_select, **site.params), changes_ops=True)


define(_Indexed(primitives.take, plans.take, axes.take_axes, rewrite.GATHER))
define(_Indexed(primitives.segment_sum, plans.segment_sum, axes.segment_sum_axes))
define(_Indexed(primitives.scatter, plans.scatter, axes.scatter_axes, rewrite.SCATTER_ADD))
define(_OneHot())
