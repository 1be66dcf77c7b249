"""The derivatives of the rows' statistics.

A first derivative is a linear primitive, whose transpose is the backward pass. So reverse mode
saves only the op's arguments, and forward mode works too. Higher ones use the reference.
"""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jax_gpumem._core.derivatives import tangents_of, zero_tangent
from jax_gpumem._core.op import OPS
from jax_gpumem._core.unused_results import drop_unused_results
from jax_gpumem._ops.loss.cotangents import Cotangents, Given
from jax_gpumem._ops.loss.head import GRADIENTS, PLACES, Head, Named
from jax_gpumem._ops.loss.primitive import LossPrimitive, backward_p, statistics_p, tangent_p


def moving_among(head: Head, tangents: Sequence[Any]) -> Named:
    """The tangents that are not symbolic zeros, by the names of their arrays."""
    x, w, _, bias, _ = head.split(tangents)
    named = zip(GRADIENTS, (w, x, bias), strict=True)
    return {name: x for name, x in named if not (x is None or isinstance(x, ad.Zero))}


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, wanted: tuple[str, ...], **params: Any
) -> tuple[Any, Any]:
    results, found = statistics_p(*primals, wanted=wanted, **params), {}
    moving, smooth = (
        moving_among(params["head"], tangents),
        tuple(x for x in wanted if x != "argmax"),
    )
    if moving and smooth:
        found = tangent_p(*primals, *moving.values(), moving=(*moving,), wanted=smooth, **params)
    return [*results.values()], [found.get(x, zero_tangent(results[x])) for x in wanted]


def _transpose_tangent(
    cotangents: Sequence[Any],
    *operands: Any,
    moving: tuple[str, ...],
    wanted: tuple[str, ...],
    **params: Any,
) -> list[Any]:
    arrays, tangents = operands[: -len(moving)], operands[-len(moving) :]
    asked = tuple(compress(moving, map(ad.is_undefined_primal, tangents)))
    if not (given := _nonzero(wanted, cotangents)):
        return [None] * len(operands)
    found = backward_p(
        *arrays, *given.values(), cotangents=Given((*given,)), wanted=asked, **params
    )
    gradients = (found[x].astype(arrays[PLACES[x]].dtype) if x in asked else None for x in moving)
    return [*[None] * len(arrays), *gradients]


def _transpose_backward(
    of_results: Sequence[Any],
    *operands: Any,
    cotangents: Cotangents,
    wanted: tuple[str, ...],
    **params: Any,
) -> list[Any]:
    """The backward pass is linear in the cotangents that it is given."""
    names = cotangents.names
    arrays, extras = operands[: -len(names)], operands[-len(names) :]
    asked = tuple(compress(names, map(ad.is_undefined_primal, extras)))
    if not (moving := _nonzero(wanted, of_results)):
        return [None] * len(operands)
    tangents = (x.astype(arrays[PLACES[name]].dtype) for name, x in moving.items())
    found = tangent_p(*arrays, *tangents, moving=(*moving,), wanted=asked, **params)
    return [*[None] * len(arrays), *map(found.get, names)]


def _nonzero(names: Sequence[str], cotangents: Sequence[Any]) -> Named:
    return {x: y for x, y in zip(names, cotangents, strict=True) if not isinstance(y, ad.Zero)}


def _higher_jvp(
    primitive: LossPrimitive, primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any
) -> tuple[Any, Any]:
    op: Any = OPS[primitive]
    reference = functools.partial(op.reference, **params)
    return primitive.bind(*primals, **params), tangents_of(reference, primals, tangents)


def _without_unused(used: list[bool], equation: JaxprEqn) -> JaxprEqn:
    """Each gradient costs a product, and each statistic some work on every logit."""
    params = equation.params | {"wanted": tuple(compress(equation.params["wanted"], used))}
    return equation.replace(outvars=list(compress(equation.outvars, used)), params=params)


ad.primitive_jvps[statistics_p] = _jvp
ad.primitive_jvps[tangent_p] = functools.partial(_higher_jvp, tangent_p)
ad.primitive_jvps[backward_p] = functools.partial(_higher_jvp, backward_p)
ad.primitive_transposes[tangent_p] = _transpose_tangent
ad.primitive_transposes[backward_p] = _transpose_backward
drop_unused_results(_without_unused, statistics_p, tangent_p, backward_p)
