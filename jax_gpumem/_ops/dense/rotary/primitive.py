"""The primitives that rotate or normalise heads. Only `accelerate` binds them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching

from jax_gpumem._core.derivatives import differentiate_as, is_zero, tangents_of, transpose_of
from jax_gpumem._core.request import Request
from jax_gpumem._core.shardings import varying_alike
from jax_gpumem._core.unused_results import drop_unused_results
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.dense.primitive import dot_p
from jax_gpumem._ops.dense.rotary.rotation import Rotation
from jax_gpumem._rewriting.head_formula import reshaped

# The kinds of rewrite, each with the name that it has in a product's kernel.
ROTARY, NORM = "rotary_embedding", "head_norm"
IN_PROJECTION = {ROTARY: "rotary_projection", NORM: "normed_projection"}

# Its operands and results are those of its `rotation`. It also has a `request`.
rotate_p = core.Primitive("gpumem_rotate")
# The same, but from the two operands of a product. It also has the parameters of `dot_p`.
# Every transformation takes it apart into those two.
rotary_dot_p = core.Primitive("gpumem_rotary_dot")
# The derivative of a rotation with sums, whose transpose is its gradient. It takes the kept array,
# the tables, the features' tangent, and for each section the tangents of the `moving` tables.
tangent_p = core.Primitive("gpumem_rotate_tangent")
rotate_p.multiple_results = rotary_dot_p.multiple_results = tangent_p.multiple_results = True


def kind_of(rotation: Rotation) -> str:
    return NORM if rotation.formula.sums else ROTARY


def in_xla(features: jax.Array, *rest: jax.Array, rotation: Rotation, **_: Any) -> list[jax.Array]:
    return rotation.apply(features, rest)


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
    return rotate_p.bind(product, *tables, rotation=rotation, request=named(op=kind_of(rotation)))


def tangent_in_xla(
    kept: jax.Array, *rest: jax.Array, rotation: Rotation, moving: tuple[int, ...], **_: Any
) -> list[jax.Array]:
    count = rotation.table_count
    tables, d_features, d_tables = rest[:count], rest[count], iter(rest[count + 1 :])
    features = jnp.pad(kept, [(0, 0), (0, rotation.columns - rotation.kept_columns)])
    tangents = [
        next(d_tables) if i % rotation.formula.tables in moving else ad.Zero(jax.typeof(x))
        for i, x in enumerate(tables)
    ]
    function = functools.partial(in_xla, rotation=rotation)
    return tangents_of(
        function, [features, *tables], [reshaped(d_features, *features.shape), *tangents]
    )


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    rotation: Rotation = params["rotation"]
    count = rotation.formula.tables
    moving = sorted({i % count for i, x in enumerate(tangents[1:]) if not is_zero(x)})
    if not (rotation.formula.sums or moving):
        with contextlib.suppress(Obstacle):
            linear = params | {"rotation": rotation.derivative()}
            d_results = rotate_p.bind(tangents[0], *primals[1:], **linear)
            return rotate_p.bind(*primals, **params), d_results
    moves_only_vectors = all(i >= count - rotation.formula.vectors for i in moving)
    # Zeros in the place of the features' tangent would meet the infinite slope of `sqrt(0)`.
    has_kernel = rotation.kept is None and moves_only_vectors and not is_zero(tangents[0])
    if rotation.formula.sums and has_kernel:
        keeping = params | {"rotation": dataclasses.replace(rotation, kept="written")}
        *results, kept = rotate_p.bind(*primals, **keeping)
        own = (x[i] for _, x in rotation.by_section(tangents[1:]) for i in moving)
        operands = kept, *primals[1:], tangents[0], *map(ad.instantiate_zeros, own)
        return results, tangent_p.bind(*varying_alike(*operands), moving=(*moving,), **params)
    reference = functools.partial(in_xla, **params)
    return rotate_p.bind(*primals, **params), tangents_of(reference, primals, tangents)


def _transpose(cotangents: Sequence[Any], features: Any, *rest: Any, **params: Any) -> list[Any]:
    rotation: Rotation = params["rotation"]
    if not (rotation.formula.sums or any(map(ad.is_undefined_primal, rest))):
        with contextlib.suppress(Obstacle):
            found, *_ = _backwards(rotation.transposed(), cotangents, rest, params["request"])
            return [reshaped(found, *features.aval.shape), *[None] * len(rest)]
    return transpose_of(in_xla, cotangents, features, *rest, **params)


def _transpose_tangent(cotangents: Sequence[Any], kept: Any, *rest: Any, **params: Any) -> Any:
    rotation: Rotation = params["rotation"]
    count = rotation.table_count
    try:
        gradient, operands = rotation.gradient(params["moving"]), [*rest[:count], kept]
        d_features, *totals = _backwards(gradient, cotangents, operands, params["request"])
    except Obstacle:
        return transpose_of(tangent_in_xla, cotangents, kept, *rest, **params)
    found = [d_features, *(row for x in totals for row in jnp.unstack(x))]
    return [None] * (1 + count) + [
        reshaped(x, *y.aval.shape).astype(y.aval.dtype) if ad.is_undefined_primal(y) else None
        for x, y in zip(found, rest[count:], strict=True)
    ]


def _backwards(
    rotation: Rotation, cotangents: Sequence[Any], rest: Sequence[jax.Array], request: Request
) -> list[jax.Array]:
    """The features' cotangent, and any totals."""
    pairs = zip(rotation.pieces, cotangents, strict=True)
    if any(is_zero(x) for piece, x in pairs if piece in rotation.sections):
        raise Obstacle(
            "a piece with no cotangent must stay zero, which an infinite table would spoil"
        )
    whole = lax.concatenate([*map(ad.instantiate_zeros, cotangents)], 1)
    results = rotate_p.bind(whole, *rest, rotation=rotation, request=request)
    return [lax.concatenate(results[: len(cotangents)], 1), *results[len(cotangents) :]]


def _without_unused_kept_array(used: list[bool], equation: core.JaxprEqn) -> core.JaxprEqn:
    """The first forward pass of a checkpoint keeps nothing."""
    rotation = equation.params["rotation"]
    if used[-1] or rotation.kept != "written":
        return equation
    params = equation.params | {"rotation": dataclasses.replace(rotation, kept=None)}
    return equation.replace(outvars=equation.outvars[:-1], params=params)


def _mapped(
    function: Callable[..., Any], operands: Sequence[jax.Array], axes: Sequence[Any], **params: Any
) -> Any:
    results = jax.vmap(functools.partial(function, **params), tuple(axes))(*operands)
    return results, [0] * len(results)


ad.primitive_jvps[rotate_p], ad.primitive_transposes[rotate_p] = _jvp, _transpose
differentiate_as(rotary_dot_p, separately)
differentiate_as(tangent_p, tangent_in_xla)
ad.primitive_transposes[tangent_p] = _transpose_tangent
batching.primitive_batchers[rotate_p] = functools.partial(_mapped, in_xla)
batching.primitive_batchers[rotary_dot_p] = functools.partial(_mapped, separately)
batching.primitive_batchers[tangent_p] = functools.partial(_mapped, tangent_in_xla)
drop_unused_results(_without_unused_kept_array, rotate_p, rotary_dot_p)
