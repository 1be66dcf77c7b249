"""What the primitive means, and how it is bound."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.sharding import NamedSharding, PartitionSpec

from jax_gpumem._convolution import Convolution, operand_sides
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import conv_arrangement
from jax_gpumem._gemm.conv_arrangement import ConvArrangement
from jax_gpumem._options import Implementation
from jax_gpumem._ragged import Side
from jax_gpumem._rules.request import Request
from jax_gpumem._rules.varying import varying_alike

# Operands: the two sides that are not `result`, in order and of one dtype. Parameters:
# `convolution`, `result`, its `shape`, `request`, and `lax.conv_general_dilated`'s `precision`
# (never None), `preferred_element_type` (None in a gradient) and `out_sharding`.
conv_p = Primitive("gpumem_conv")


def convolve(*operands: jax.Array, **params: Any) -> jax.Array:
    return conv_p.bind(*varying_alike(*operands), **params)


def explicit_sharding(aval: ShapedArray) -> NamedSharding | None:
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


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


def arranged(
    implementation: Implementation,
    operands: Sequence[ShapedArray],
    out: ShapedArray,
    params: dict[str, Any],
) -> ConvArrangement | None:
    """A kernel's view of it, or None if it is empty. Raises an `Obstacle` if no card has one."""
    if implementation == "pallas":
        raise Obstacle("there is no Pallas kernel for convolutions")
    result = params["result"]
    arrays = dict(zip(operand_sides(result), operands, strict=True)) | {result: out}
    return conv_arrangement.arrange(params["convolution"], result, arrays)


@conv_p.def_abstract_eval
def _abstract_eval(*operands: ShapedArray, request: Request, **params: Any) -> Any:
    (out,) = jax.make_jaxpr(functools.partial(xla_conv, **params))(*operands).out_avals
    # Refuses what no GPU could run, at the user's own line rather than at lowering. A gradient
    # waits until then, since it may go unused.
    if request.implementation in ("cuda", "pallas") and params["result"] is Side.OUT:
        try:
            arranged(request.implementation, operands, out, params)
        except Obstacle as obstacle:
            request.allow_fallback(obstacle)
    return out
