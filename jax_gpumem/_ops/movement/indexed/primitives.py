"""The three indexed primitives, and how they are bound."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive

from jax_gpumem._core.auto_axes import can_use_auto_axes, in_auto_axes
from jax_gpumem._core.request import Request
from jax_gpumem._core.varying import varying_alike
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.movement.indexed import reference


class Indexed:
    """Calling it binds `primitive`, whose parameters are `request` and those of `xla`."""

    def __init__(self, xla: Callable[..., jax.Array]) -> None:
        self.xla, self.primitive = xla, Primitive(f"gpumem_{xla.__name__}")

    def __call__(self, *operands: jax.Array, request: Request, **params: Any) -> jax.Array:
        types = list(map(jax.typeof, operands))
        if any(x.sharding.spec.unreduced for x in types):
            request.allow_fallback(Obstacle("an operand is unreduced"))
            return self.xla(*operands, **params)
        if any(any(x.sharding.spec.partitions) for x in types):
            (out,) = jax.make_jaxpr(functools.partial(self.xla, **params))(*operands).out_avals
            if not can_use_auto_axes(request, out.sharding):
                return self.xla(*operands, **params)
            # JAX could not infer the shardings of the gradients.
            again = functools.partial(self, request=request, **params)
            return in_auto_axes(again, out.sharding, *operands)
        return self.primitive.bind(*varying_alike(*operands), request=request, **params)


take = Indexed(reference.take)
segment_sum = Indexed(reference.segment_sum)
scatter = Indexed(reference.scatter)
