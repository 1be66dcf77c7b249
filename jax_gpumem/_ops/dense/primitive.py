"""The primitive behind matmul, dot_general and einsum, and its transformation rules."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jax.sharding import NamedSharding

from jax_gpumem._core.contraction import Contraction, Labels, permutation
from jax_gpumem._core.request import Request
from jax_gpumem._core.shardings import (
    explicit_sharding,
    partitions,
    transposed_sharding,
    with_partitions,
)
from jax_gpumem._errors import Obstacle

# Parameters: `contraction`, `request`, and `lax.dot_general`'s `precision` (never None),
# `preferred_element_type` and `out_sharding`.
dot_p = Primitive("gpumem_dot")


def needs_lax_dot(request: Request, out_sharding: NamedSharding | None) -> bool:
    """Whether only `lax.dot_general` can give this result. Raises if a kernel was named."""
    # Newer JAX rewrites unreduced values before lowering, by rules private to each primitive.
    if out_sharding is None or not out_sharding.spec.unreduced:
        return False
    request.allow_fallback(Obstacle("the result's sharding has unreduced axes"))
    return True


def xla_dot(
    lhs: jax.Array,
    rhs: jax.Array,
    *,
    contraction: Contraction,
    out_sharding: NamedSharding | None,
    **dot_general_params: Any,
) -> jax.Array:
    """What the primitive means."""
    if contraction.swapped().dot_general_out == contraction.out != contraction.dot_general_out:
        contraction, lhs, rhs = contraction.swapped(), rhs, lhs
    produced, wanted = contraction.dot_general_out, contraction.out
    out = lax.dot_general(
        lhs,
        rhs,
        contraction.dimension_numbers,
        out_sharding=transposed_sharding(out_sharding, permutation(wanted, produced)),
        **dot_general_params,
    )
    return lax.transpose(out, permutation(produced, wanted))


def _cotangent(
    wanted: ShapedArray,
    lhs: jax.Array,
    rhs: jax.Array,
    contraction: Contraction,
    *,
    request: Request,
    **params: Any,
) -> jax.Array:
    params["out_sharding"] = explicit_sharding(wanted)
    if needs_lax_dot(request, params["out_sharding"]):
        out = xla_dot(lhs, rhs, contraction=contraction, **params)
    else:
        out = dot_p.bind(lhs, rhs, contraction=contraction, request=request, **params)
    if jnp.iscomplexobj(out) and not jnp.issubdtype(wanted.dtype, jnp.complexfloating):
        out = lax.real(out)
    return lax.convert_element_type(out, wanted.dtype) if out.dtype != wanted.dtype else out


def _transpose_lhs(
    g: jax.Array, lhs: Any, rhs: jax.Array, *, contraction: Contraction, **params: Any
) -> jax.Array:
    c = contraction
    return _cotangent(lhs.aval, g, rhs, Contraction(c.out, c.rhs, c.lhs), **params)


def _transpose_rhs(
    g: jax.Array, lhs: jax.Array, rhs: Any, *, contraction: Contraction, **params: Any
) -> jax.Array:
    c = contraction
    return _cotangent(rhs.aval, lhs, g, Contraction(c.lhs, c.out, c.rhs), **params)


ad.defbilinear(dot_p, _transpose_lhs, _transpose_rhs)


def batched_parameters(
    axis_data: Any,
    mapped_axes: Sequence[int | None],
    *,
    contraction: Contraction,
    out_sharding: NamedSharding | None,
    **params: Any,
) -> dict[str, Any]:
    """The mapped axis gets a new label where it lies. An unmapped operand is not broadcast."""
    label = max(contraction.lhs + contraction.rhs, default=-1) + 1

    def insert(labels: Labels, axis: int | None) -> Labels:
        return labels if axis is None else (*labels[:axis], label, *labels[axis:])

    if out_sharding is not None:
        inner = partitions(out_sharding, len(contraction.out))
        out_sharding = with_partitions(out_sharding, [axis_data.explicit_mesh_axis, *inner])
    contraction = Contraction(
        insert(contraction.lhs, mapped_axes[0]),
        insert(contraction.rhs, mapped_axes[1]),
        insert(contraction.out, 0),
    )
    return params | {"contraction": contraction, "out_sharding": out_sharding}


def _batch(
    axis_data: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
) -> tuple[jax.Array, int | None]:
    if all(axis is None for axis in axes):
        return dot_p.bind(*operands, **params), None
    return dot_p.bind(*operands, **batched_parameters(axis_data, axes, **params)), 0


batching.fancy_primitive_batchers[dot_p] = _batch
