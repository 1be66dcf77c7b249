"""Primitives that compute nothing, and only tell the lowering something."""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching


def identity(x: Any, **_: Any) -> Any:
    return x


def identity_primitive(name: str, marks_derivatives: bool) -> Primitive:
    """It has every rule but a lowering."""
    primitive = Primitive(name)
    on_derivative = primitive.bind if marks_derivatives else identity

    def transpose(g: Any, _: Any, **params: Any) -> list[Any]:
        return [g if isinstance(g, ad.Zero) else on_derivative(g, **params)]

    def batch(_: Any, operands: list[jax.Array], axes: list[int | None], **params: Any) -> Any:
        return primitive.bind(*operands, **params), axes[0]

    primitive.def_impl(identity)
    primitive.def_abstract_eval(identity)
    ad.defjvp(primitive, lambda g, _, **params: on_derivative(g, **params))
    ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = batch
    return primitive
