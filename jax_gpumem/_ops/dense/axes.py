"""How a dense product splits between devices."""

from collections.abc import Callable
from typing import Any

import jax
from jax.core import ShapedArray

from jax_gpumem._core.contraction import Contraction
from jax_gpumem._core.partition.factors import Factors, in_order
from jax_gpumem._core.partition.shard import Shard
from jax_gpumem._core.request import Request
from jax_gpumem._ops.dense.primitive import dot_p


def dot_axes(*_: ShapedArray, contraction: Contraction, **params: Any) -> Factors:
    params |= {"contraction": contraction, "out_sharding": None}

    def local(
        shard: Shard, request: Request, *operands: jax.Array, bind: Callable[..., Any] = dot_p.bind
    ) -> Any:
        return shard.total(bind(*operands, request=request, **params))

    operands = in_order(contraction.lhs, contraction.rhs)
    return Factors(operands, [contraction.out], local, has_a_match_in_xla=True)
