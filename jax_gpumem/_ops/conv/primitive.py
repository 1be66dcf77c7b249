"""What the primitive means, and how it is bound."""

from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import NamedSharding, PartitionSpec

from jax_gpumem._core.contraction import Side
from jax_gpumem._core.shardings import explicit_sharding
from jax_gpumem._core.varying import varying_alike
from jax_gpumem._ops.conv.convolution import Convolution

# Operands: the two sides that are not `result`, in order and of one dtype. Parameters:
# `convolution`, `result`, its `shape`, `request`, and `lax.conv_general_dilated`'s `precision`
# (never None), `preferred_element_type` (None in a gradient) and `out_sharding`.
conv_p = Primitive("gpumem_conv")


def convolve(*operands: jax.Array, **params: Any) -> jax.Array:
    return conv_p.bind(*varying_alike(*operands), **params)


def xla_conv(
    first: jax.Array,
    second: jax.Array,
    *,
    convolution: Convolution,
    result: Side,
    shape: tuple[int, ...],
    out_sharding: NamedSharding | None,
    **numerics: Any,
) -> jax.Array:
    """A gradient is JAX's own, so XLA sees the pattern that it hands to cuDNN."""
    keywords = vars(convolution) | numerics
    if result is Side.OUT:
        return lax.conv_general_dilated(first, second, **keywords, out_sharding=out_sharding)
    cotangent = jax.typeof(second)

    def linear(wanted: jax.Array) -> jax.Array:
        lhs, rhs = (wanted, first) if result is Side.LHS else (first, wanted)
        return lax.conv_general_dilated(
            lhs, rhs, **keywords, out_sharding=explicit_sharding(cotangent)
        )

    sharding = out_sharding or cotangent.sharding.update(spec=PartitionSpec())
    return jax.linear_transpose(linear, cotangent.update(shape=shape, sharding=sharding))(second)[0]
