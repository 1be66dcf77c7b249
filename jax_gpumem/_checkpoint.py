"""Policies for `jax.checkpoint`, whose own ones recognise only JAX's products."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import ad_checkpoint, lax
from jax.core import ShapedArray

from jax_gpumem._rules import jax_private
from jax_gpumem._rules.conv.primitive import conv_p
from jax_gpumem._rules.dot import dot_p
from jax_gpumem._rules.fp8.scaled import scaled_p
from jax_gpumem._rules.fp8.training import fp8_dot_p
from jax_gpumem._rules.fused.primitive import fused_p
from jax_gpumem._rules.ragged.fan_out import fan_out_p
from jax_gpumem._rules.ragged.primitive import ragged_p

Policy = Callable[..., Any]

_PRODUCTS = (dot_p, fan_out_p, fp8_dot_p, fused_p, ragged_p, scaled_p)
_MATRICES = (((1,), (0,)), ((), ()))


def checkpoint_policy(policy: Policy) -> Policy:
    """One of `jax.checkpoint_policies`, or your own, made to treat our products as JAX's.

    It is asked about each as a `dot_general`, and about a convolution as JAX's convolution.
    """
    if not callable(policy):
        raise TypeError(f"policy must be a function; got {type(policy).__name__}")
    return policy if isinstance(policy, _Translated) else _Translated(policy)


def saves_products(policy: Policy) -> bool:
    """Whether the policy saves products, on the device or the host."""
    matrix = ShapedArray((1024, 1024), jnp.float32)
    (product,) = jax.make_jaxpr(lax.dot)(matrix, matrix).eqns
    answer = policy(product.primitive, matrix, matrix, **product.params)
    return bool(answer) and answer is not ad_checkpoint.Recompute


@functools.cache
def _ragged_dot_general() -> Any:
    """JAX has no public name for the primitive."""
    rows, weights = (ShapedArray((1,) * rank, jnp.float32) for rank in (2, 3))
    traced = jax.make_jaxpr(lax.ragged_dot)(rows, weights, ShapedArray((1,), jnp.int32))
    return traced.eqns[-1].primitive


# Equal policies keep JAX's caches in use.
@dataclasses.dataclass(frozen=True)
class _Translated:
    policy: Policy

    def __call__(self, primitive: Any, *avals: Any, **params: Any) -> Any:
        if primitive is not conv_p and primitive not in _PRODUCTS:
            return self.policy(primitive, *avals, **params)
        common = ("precision", "preferred_element_type", "out_sharding")
        own = {name: params.get(name) for name in common}
        if primitive is conv_p:
            own |= vars(params["convolution"])
            return self.policy(lax.conv_general_dilated_p, *avals, **own)
        if "form" in params and params["request"].plain_dtype is not None:
            # `accelerate` is not to save more than the plain program would.
            own["ragged_dot_dimension_numbers"] = params["form"].dimension_numbers
            return self.policy(_ragged_dot_general(), *avals[:3], **own)
        labels = params.get("contraction")
        own["dimension_numbers"] = labels.dimension_numbers if labels else _MATRICES
        return self.policy(lax.dot_general_p, *avals[:2], **own)


for _primitive in (conv_p, *_PRODUCTS):
    jax_private.save_under_remat3(_primitive, checkpoint_policy)

dots_saveable = checkpoint_policy(jax.checkpoint_policies.dots_saveable)
"""`jax.checkpoint_policies.dots_saveable`, for our products too."""
