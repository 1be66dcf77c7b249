"""Runs one of JAX's own functions with its products moved to our primitive.

Tracing the real function gives every op JAX's broadcasting, dtype rules and errors, in whichever
version of JAX is installed.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import primitives

from jax_gpumem._core.contraction import DEFAULT_PRECISION, Contraction
from jax_gpumem._core.request import Request
from jax_gpumem._core.shardings import transposed_sharding
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.dense.primitive import dot_p, needs_lax_dot


def call_rerouted(
    request: Request, function: Callable[..., jax.Array], *operands: Any, **static: Any
) -> jax.Array:
    """`function(*operands, **static)`. Keywords that are None are left to their defaults."""
    given = tuple((name, _hashable(value)) for name, value in static.items() if value is not None)
    return _gpumem_op(request, function, given, *operands)


# Jitted so that eager calls are cached; inlined so that lowering sees the operands' producers.
@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=jax.Inline.JAX_EARLY)
def _gpumem_op(
    request: Request, function: Callable[..., jax.Array], static: tuple[Any, ...], *operands: Any
) -> jax.Array:
    traced = jax.make_jaxpr(functools.partial(function, **dict(static)))(*operands)
    # `jaxpr_as_fun` would switch `jax_debug_nans` off.
    rerouted = _rerouted(traced, request)
    (out,) = jax.core.eval_jaxpr(rerouted, rerouted.consts, *jax.tree.leaves(operands))
    return out


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    return tuple(map(_hashable, value)) if type(value) in (list, tuple) else value


def _rerouted(closed: Any, request: Request) -> Any:
    eqns: list[Any] = []
    for eqn in closed.jaxpr.eqns:
        last_product = eqns[-1].outvars if eqns and eqns[-1].primitive is dot_p else None
        if eqn.primitive is primitives.dot_general_p:
            eqn = _our_dot(eqn, request)
        elif eqn.primitive is primitives.transpose_p and eqn.invars == last_product:
            # matmul and einsum transpose a product straight away, and never use the original again.
            eqn = _with_result_transposed(eqns.pop(), eqn)
        elif "jaxpr" in eqn.params and eqn.primitive is primitives.jit_p:
            eqn = eqn.replace(
                params=eqn.params | {"jaxpr": _rerouted(eqn.params["jaxpr"], request)}
            )
        eqns.append(eqn)
    return closed.replace(jaxpr=closed.jaxpr.replace(eqns=eqns))


def _our_dot(eqn: Any, request: Request) -> Any:
    rest = dict(eqn.params)
    ranks = (operand.aval.ndim for operand in eqn.invars)
    params = {
        "contraction": Contraction.from_dimension_numbers(rest.pop("dimension_numbers"), *ranks),
        "precision": rest.pop("precision") or DEFAULT_PRECISION,
        "preferred_element_type": rest.pop("preferred_element_type"),
        "out_sharding": rest.pop("out_sharding"),
        "request": request,
    }
    # Newer versions of JAX add parameters, such as `reduction_order`.
    if unknown := [name for name, value in rest.items() if value is not None]:
        request.allow_fallback(Obstacle(f"only XLA implements {', '.join(unknown)}"))
        return eqn
    if needs_lax_dot(request, params["out_sharding"]):
        return eqn
    return eqn.replace(primitive=dot_p, params=params)


def _with_result_transposed(dot: Any, transpose: Any) -> Any:
    axes = transpose.params["permutation"]
    old = dot.params["contraction"]
    changed = {
        "contraction": Contraction(old.lhs, old.rhs, tuple(old.out[axis] for axis in axes)),
        "out_sharding": transposed_sharding(dot.params["out_sharding"], axes),
    }
    return dot.replace(outvars=transpose.outvars, params=dot.params | changed)
