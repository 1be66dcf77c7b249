"""Attention's derivatives.

A first derivative is a linear primitive, whose transpose is the backward pass. So reverse mode
saves only that primitive's arguments, and forward mode works too. Higher ones use the reference.
"""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jax_gpumem._core.derivatives import is_zero, tangents_of, zero_tangent
from jax_gpumem._core.op import OPS
from jax_gpumem._core.shardings import in_auto_axes_giving
from jax_gpumem._core.unused_results import drop_unused_results
from jax_gpumem._ops.attention.form import MERGED, in_vmaps
from jax_gpumem._ops.attention.primitive import (
    SAVED,
    AttentionPrimitive,
    attention_p,
    backward_p,
    has_remainder,
    paged_p,
    tangent_p,
)
from jax_gpumem._ops.attention.reference import Attention, gather_pages
from jax_gpumem._ops.attention.scoring import Scoring


def resume(saved: Sequence[jax.Array], *arguments: jax.Array, **params: Any) -> list[jax.Array]:
    """The forward pass's `saved` results, with the derivatives that they had."""

    def rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        results, arrays = primals
        d_results = _first_derivative(results, arrays, tangents[1], **params)
        zeros = (SymbolicZero(x.aval) if is_zero(x) else x for x in d_results)
        return known(results, arrays), list(zeros)

    known = jax.custom_jvp(lambda results, _: results)
    known.defjvp(rule, symbolic_zeros=True)
    return known(list(saved), arguments)


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    count = 3 + params["with_remainder"]
    params["with_remainder"] = has_remainder(primals[0])
    results = attention_p(*primals, **params)
    return results[:count], _first_derivative(results, primals, tangents, **params)[:count]


def _first_derivative(
    results: Sequence[jax.Array],
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    scoring: Scoring,
    with_remainder: bool,
    **params: Any,
) -> list[Any]:
    arrays, operands = primals[:3], primals[3:]
    moving = {
        i: x
        for i, x in enumerate(tangents[3:])
        if not is_zero(x) and (scoring.score_reads(i) or i == scoring.sinks)
    }
    d_results: list[Any] = list(map(zero_tangent, results))
    if moving or not all(map(is_zero, tangents[:3])):
        d_arrays = (
            jnp.zeros_like(x) if is_zero(y) else y for x, y in zip(arrays, tangents, strict=False)
        )
        remainder = results[3] if with_remainder else _no_remainder(results[0])
        arguments = *arrays, *results[:3], remainder, *d_arrays, *operands, *moving.values()
        (d_results[0],) = tangent_p(*arguments, scoring=scoring, moving=(*moving,), **params)
    return d_results


def _no_remainder(out: jax.Array) -> jax.Array:
    """Where no kernel can read it, an array that is saved anyway takes its place."""
    return jnp.zeros_like(out) if has_remainder(out) else out


def _transpose_tangent(
    cotangents: Sequence[Any], *arguments: Any, moving: tuple[int, ...], **params: Any
) -> list[Any]:
    first = len(arguments) - len(moving)
    asked = {i: at for at, i in enumerate(moving, first) if ad.is_undefined_primal(arguments[at])}
    d_out, operands = ad.instantiate_zeros(cotangents[0]), arguments[tangent_p.arrays : first]
    gradients = backward_p(*arguments[:SAVED], d_out, *operands, moving=(*asked,), **params)
    found = dict(zip([*range(SAVED, SAVED + 3), *asked.values()], gradients, strict=True))
    return [found[at] if ad.is_undefined_primal(x) else None for at, x in enumerate(arguments)]


def _transpose_backward(cotangents: Sequence[Any], *arguments: Any, **params: Any) -> list[Any]:
    """The backward pass is linear in the result's cotangent."""
    tangents, operands = [*map(ad.instantiate_zeros, cotangents)], arguments[backward_p.arrays :]
    (d_out,) = tangent_p(*arguments[:SAVED], *tangents[:3], *operands, *tangents[3:], **params)
    return [*[None] * SAVED, d_out, *[None] * len(operands)]


def _higher_jvp(
    primitive: AttentionPrimitive,
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    **params: Any,
) -> tuple[Any, Any]:
    """The reference recomputes the forward pass's results, so their tangents are not needed."""
    op: Any = OPS[primitive]
    reference = functools.partial(op.reference, **params)
    return primitive(*primals, **params), tangents_of(reference, primals, tangents)


def _paged_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any
) -> tuple[Any, Any]:
    """Derivatives are those of attention to a copy of the pages in use."""

    def gathered(query: Any, keys: Any, values: Any, table: Any, *operands: Any) -> list[jax.Array]:
        key, value = gather_pages(keys, table), gather_pages(values, table)
        whole = Attention(query, key, value, operands, params["scoring"], params["precision"])
        seen = whole.without_unseen_keys()
        own = params | {"form": MERGED, "with_remainder": False}
        return attention_p(query, seen.key, seen.value, *operands, **own)

    def mapped(*arrays: jax.Array) -> list[jax.Array]:
        return in_vmaps(gathered, arrays, paged_p.roles(len(arrays)), params["form"].mapped)

    results = paged_p(*primals, **params)
    function = in_auto_axes_giving(mapped, [*map(jax.typeof, results)])
    return results, [tangents_of(function, primals, tangents)[0], *map(zero_tangent, results[1:])]


def _without_unused_remainder(used: list[bool], equation: JaxprEqn) -> JaxprEqn:
    if any(used[3:]):
        return equation
    params = equation.params | {"with_remainder": False}
    return equation.replace(outvars=equation.outvars[:3], params=params)


def _without_unused_gradients(used: list[bool], equation: JaxprEqn) -> JaxprEqn:
    """An operand's gradient can cost more than all the others."""
    moving = tuple(compress(equation.params["moving"], used[3:]))
    results = [*equation.outvars[:3], *compress(equation.outvars[3:], used[3:])]
    return equation.replace(outvars=results, params=equation.params | {"moving": moving})


ad.primitive_jvps[attention_p] = _jvp
ad.primitive_jvps[paged_p] = _paged_jvp
ad.primitive_jvps[tangent_p] = functools.partial(_higher_jvp, tangent_p)
ad.primitive_jvps[backward_p] = functools.partial(_higher_jvp, backward_p)
ad.primitive_transposes[tangent_p] = _transpose_tangent
ad.primitive_transposes[backward_p] = _transpose_backward
drop_unused_results(_without_unused_gradients, backward_p)
drop_unused_results(_without_unused_remainder, attention_p)
