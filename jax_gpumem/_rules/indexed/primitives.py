"""The three primitives, each made from its XLA reference and its kernel's plan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jax_gpumem._errors import Obstacle
from jax_gpumem._options import Implementation
from jax_gpumem._rules import lowering
from jax_gpumem._rules.auto_axes import can_use_auto_axes, in_auto_axes
from jax_gpumem._rules.choice import Choice
from jax_gpumem._rules.indexed import plans, reference
from jax_gpumem._rules.movement_choice import Plan, check_while_tracing, choose_movement
from jax_gpumem._rules.request import Request
from jax_gpumem._rules.varying import varying_alike


class Indexed:
    """Calling it binds `primitive`, whose parameters are `request` and those of `xla`."""

    def __init__(self, xla: Callable[..., jax.Array], plan: Callable[..., Plan]) -> None:
        self._xla, self._plan = xla, plan
        self.primitive = Primitive(f"gpumem_{xla.__name__}")
        self.primitive.def_abstract_eval(self._abstract_eval)
        lowering.register(self.primitive, self._choose)

    def __call__(self, *operands: jax.Array, request: Request, **params: Any) -> jax.Array:
        types = list(map(jax.typeof, operands))
        if any(x.sharding.spec.unreduced for x in types):
            request.allow_fallback(Obstacle("an operand is unreduced"))
            return self._xla(*operands, **params)
        if any(any(x.sharding.spec.partitions) for x in types):
            (out,) = jax.make_jaxpr(functools.partial(self._xla, **params))(*operands).out_avals
            if not can_use_auto_axes(request, out.sharding):
                return self._xla(*operands, **params)
            # JAX could not infer the shardings of the gradients.
            again = functools.partial(self, request=request, **params)
            return in_auto_axes(again, out.sharding, *operands)
        return self.primitive.bind(*varying_alike(*operands), request=request, **params)

    def _abstract_eval(
        self, *operands: ShapedArray, request: Request, **params: Any
    ) -> ShapedArray:
        (out,) = jax.make_jaxpr(functools.partial(self._xla, **params))(*operands).out_avals
        arrays = (*operands, out)
        check_while_tracing(request, arrays, functools.partial(self._planned, arrays, params))
        return out

    def _planned(
        self, arrays: Sequence[ShapedArray], params: dict[str, Any], implementation: Implementation
    ) -> Plan:
        if implementation == "pallas":
            raise Obstacle("there is no Pallas kernel for indexing")
        return self._plan(*arrays, **params)

    def _choose(self, site: lowering.Site) -> Choice:
        plan = functools.partial(self._planned, (*site.operands, *site.results), site.params)
        return choose_movement(site, functools.partial(self._xla, **site.params), plan)


take = Indexed(reference.take, plans.take)
segment_sum = Indexed(reference.segment_sum, plans.segment_sum)
scatter = Indexed(reference.scatter, plans.scatter)
