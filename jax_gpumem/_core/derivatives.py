"""What the ops' rules for derivatives share."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad


def is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero | SymbolicZero)


def zero_tangent(primal: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


def tangents_of(
    function: Callable[..., Any], primals: Sequence[jax.Array], tangents: Sequence[Any]
) -> Any:
    """Those of the function's results. A symbolic zero among `tangents` costs nothing."""
    return _jvp_of(function, primals, tangents)[1]


def _jvp_of(
    function: Callable[..., Any], primals: Sequence[jax.Array], tangents: Sequence[Any]
) -> Any:
    moving = {i: x for i, x in enumerate(tangents) if not is_zero(x)}

    def of_moving(own: dict[int, jax.Array]) -> Any:
        return function(*(own.get(i, x) for i, x in enumerate(primals)))

    return jax.jvp(of_moving, [{i: primals[i] for i in moving}], [moving])


def transpose_of(
    function: Callable[..., list[jax.Array]],
    cotangents: Sequence[Any],
    *arguments: Any,
    **params: Any,
) -> list[Any]:
    """A rule of transposition for a primitive that computes what `function` does."""
    unknown = {i: x.aval for i, x in enumerate(arguments) if ad.is_undefined_primal(x)}
    used = [not is_zero(x) for x in cotangents]

    def linear(given: dict[int, jax.Array]) -> list[jax.Array]:
        results = function(*(given.get(i, x) for i, x in enumerate(arguments)), **params)
        return [*itertools.compress(results, used)]

    (found,) = jax.linear_transpose(linear, unknown)([*itertools.compress(cotangents, used)])
    return [found.get(i) for i in range(len(arguments))]


def differentiate_as(primitive: Primitive, function: Callable[..., list[jax.Array]]) -> None:
    """For a primitive with a list of results, which `function` computes from other ops."""

    def jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
        return _jvp_of(functools.partial(function, **params), primals, tangents)

    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = functools.partial(transpose_of, function)
