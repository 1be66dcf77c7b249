"""A rotary embedding's primitives: alone, and after a product. Only `accelerate` binds them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching

from jax_gpumem._core.derivatives import differentiate_as, is_zero, tangents_of, transpose_of
from jax_gpumem._core.request import Request
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.dense.primitive import dot_p
from jax_gpumem._ops.dense.rotary.rotation import Rotation, reshaped

KIND = "rotary_embedding"

# features, *tables -> the pieces. Its parameters are `rotation` and `request`.
rotate_p = core.Primitive("gpumem_rotate")
# lhs, rhs, *tables -> those of their product. It also has the parameters of `dot_p`.
# Every transformation takes it apart into those two.
rotary_dot_p = core.Primitive("gpumem_rotary_dot")
rotate_p.multiple_results = rotary_dot_p.multiple_results = True


def in_xla(
    features: jax.Array, *tables: jax.Array, rotation: Rotation, **_: Any
) -> list[jax.Array]:
    return rotation.apply(features, tables)


def separately(
    lhs: jax.Array,
    rhs: jax.Array,
    *tables: jax.Array,
    rotation: Rotation,
    request: Request,
    **params: Any,
) -> list[jax.Array]:
    named = functools.partial(dataclasses.replace, request)
    product = dot_p.bind(lhs, rhs, request=named(op="dot_general"), **params)
    return rotate_p.bind(product, *tables, rotation=rotation, request=named(op=KIND))


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    results = rotate_p.bind(*primals, **params)
    if all(map(is_zero, tangents[1:])):
        with contextlib.suppress(Obstacle):
            linear = params | {"rotation": params["rotation"].derivative()}
            return results, rotate_p.bind(tangents[0], *primals[1:], **linear)
    return results, tangents_of(functools.partial(in_xla, **params), primals, tangents)


def _transpose(cotangents: Sequence[Any], features: Any, *tables: Any, **params: Any) -> list[Any]:
    """A piece with no cotangent must stay zero, which an infinite table would spoil."""
    rotation: Rotation = params["rotation"]
    pairs = zip(rotation.pieces, cotangents, strict=True)
    lacks_one = any(is_zero(x) for piece, x in pairs if piece in rotation.sections)
    if not (lacks_one or any(map(ad.is_undefined_primal, tables))):
        with contextlib.suppress(Obstacle):
            back = params | {"rotation": rotation.transposed()}
            whole = lax.concatenate([*map(ad.instantiate_zeros, cotangents)], 1)
            found = lax.concatenate(rotate_p.bind(whole, *tables, **back), 1)
            return [reshaped(found, *features.aval.shape), *[None] * len(tables)]
    return transpose_of(in_xla, cotangents, features, *tables, **params)


def _mapped(
    function: Callable[..., Any], operands: Sequence[jax.Array], axes: Sequence[Any], **params: Any
) -> Any:
    results = jax.vmap(functools.partial(function, **params), tuple(axes))(*operands)
    return results, [0] * len(results)


ad.primitive_jvps[rotate_p], ad.primitive_transposes[rotate_p] = _jvp, _transpose
batching.primitive_batchers[rotate_p] = functools.partial(_mapped, in_xla)
differentiate_as(rotary_dot_p, separately)
batching.primitive_batchers[rotary_dot_p] = functools.partial(_mapped, separately)
