"""An identity that has `explain` list an op which `accelerate` left to JAX."""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_gpumem._rules import lowering
from jax_gpumem._rules.choice import Choice

# Parameters: `request`, the `reason`, and the op's `signature`.
remark_p = Primitive("gpumem_remark")


def _identity(x: Any, **_: Any) -> Any:
    return x


def _batch(_: Any, operands: list[jax.Array], axes: list[int | None], **params: Any) -> Any:
    return remark_p.bind(*operands, **params), axes[0]


lowering.register(remark_p, lambda site: Choice("xla", site.params["reason"], _identity))
remark_p.def_impl(_identity)
remark_p.def_abstract_eval(_identity)
ad.defjvp(remark_p, lambda g, _, **__: g)
ad.primitive_transposes[remark_p] = lambda g, _, **__: [g]
batching.fancy_primitive_batchers[remark_p] = _batch
