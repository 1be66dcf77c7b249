"""One left operand times several right ones, as a primitive that is linear in the left.

It exists for its transpose, which is one product with a term for each. Separate products would each
write a cotangent, and each sum its rows.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_gpumem._core.contraction import Side
from jax_gpumem._core.define import define
from jax_gpumem._core.looped_vmap import batch_in_a_loop
from jax_gpumem._core.op import Op
from jax_gpumem._core.shardings import varying_alike
from jax_gpumem._ops.ragged.forms import Form
from jax_gpumem._ops.ragged.primitive import (
    as_jax_product,
    indexing_steps,
    jvp,
    ragged_dot,
    split_routing,
    transposed,
)

# Operands: `lhs`, each `rhs`, and the routing. Parameters: `ragged_p`'s.
fan_out_p = Primitive("gpumem_ragged_fan_out")
fan_out_p.multiple_results = True


def fan_out(*operands: jax.Array, **params: Any) -> list[jax.Array]:
    return fan_out_p.bind(*varying_alike(*operands), **params)


def _each[T](operands: Sequence[T], indexed: Side | None) -> list[tuple[T, ...]]:
    (lhs, *rhs), routing = split_routing(operands, indexed)
    return [(lhs, x, *routing) for x in rhs]


def _separately(*operands: jax.Array, **params: Any) -> list[jax.Array]:
    return [ragged_dot(*x, **params) for x in _each(operands, params["indexed"])]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    pairs = zip(*(_each(x, params["indexed"]) for x in (primals, tangents)), strict=True)
    return tuple(zip(*(jvp(*x, **params) for x in pairs), strict=True))


def _transpose(gs: Sequence[Any], *operands: Any, form: Form, **params: Any) -> list[Any]:
    (lhs, *rhs), routing = split_routing(operands, params["indexed"])
    terms = list(zip(gs, rhs, strict=True))
    cotangent = transposed(terms, Side.LHS, lhs.aval, routing, form=form, **params)
    return [cotangent, *[None] * (len(operands) - 1)]


class _FanOut(Op):
    primitive = fan_out_p
    expansion = staticmethod(_separately)
    as_jax_op = staticmethod(as_jax_product)
    checked_like = "ragged_dot_general"
    checked_steps = staticmethod(indexing_steps)


ad.primitive_jvps[fan_out_p] = _jvp
ad.primitive_transposes[fan_out_p] = _transpose
batching.fancy_primitive_batchers[fan_out_p] = functools.partial(batch_in_a_loop, fan_out)
define(_FanOut())
