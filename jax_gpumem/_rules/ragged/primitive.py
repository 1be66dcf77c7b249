"""What the primitive means, and how it is bound."""

import functools
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jax_gpumem._ragged import Form, within_rows
from jax_gpumem._rules import lowering
from jax_gpumem._rules.ragged.choice import check_while_tracing, choose_ragged
from jax_gpumem._rules.request import Request

# Operands: `lhs`, `rhs` and int32 `sizes`. Parameters: `form`, `request`, and
# `lax.ragged_dot_general`'s `precision` (never None) and `preferred_element_type`.
ragged_p = Primitive("gpumem_ragged_dot")


def ragged_dot(*operands: jax.Array, request: Request, **params: Any) -> jax.Array:
    types = list(map(jax.typeof, operands))
    # Under shard_map, a cotangent varies wherever any operand does.
    varying = frozenset().union(*(x.manual_axis_type.varying for x in types))
    missing = (tuple(varying - x.manual_axis_type.varying) for x in types)
    alike = map(functools.partial(lax.pcast, to="varying"), operands, missing)
    return ragged_p.bind(*alike, request=request, **params)


def xla_ragged_dot(
    lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, *, form: Form, **params: Any
) -> jax.Array:
    sizes = within_rows(sizes, lhs.shape[0])
    return lax.ragged_dot_general(lhs, rhs, sizes, form.dimension_numbers, **params)


@ragged_p.def_abstract_eval
def _abstract_eval(*operands: ShapedArray, request: Request, form: Form, **params: Any) -> Any:
    meaning = functools.partial(
        lax.ragged_dot_general, ragged_dot_dimension_numbers=form.dimension_numbers, **params
    )
    (out,) = jax.make_jaxpr(meaning)(*operands).out_avals
    check_while_tracing(request, (*operands, out), form, params["precision"])
    return out


lowering.register(ragged_p, functools.partial(choose_ragged, xla_ragged_dot))
