"""Instances of the convolution, one for each im2col loader."""

import jax
import jax.numpy as jnp

from jax_gpumem import GemmConfig
from jax_gpumem._card import Card
from jax_gpumem._core.contraction import Side
from jax_gpumem._ops.conv import arrangement as conv_arrangement
from jax_gpumem._ops.conv.cuda import HopperConv
from jax_gpumem._ops.conv.primitive import Convolution


def sources(card: Card) -> list[str]:
    if card.has_tmem:
        return []
    array = jax.core.ShapedArray((8, 8, 8, 8), jnp.bfloat16)
    traced = jax.make_jaxpr(lambda x: jax.lax.conv(x, x, (1, 1), "SAME"))(array)
    convolution, arrays = Convolution.of(traced.eqns[-1].params), dict.fromkeys(Side, array)
    problems = (conv_arrangement.arrange(convolution, x, arrays) for x in (Side.OUT, Side.RHS))
    return [HopperConv(x, GemmConfig(cluster_n=2, stages=3), card).source() for x in problems if x]
