"""Narrow products: training in flax's fp8, and inference with int8 or int4 weights."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from .llama import DTYPE, norm


class Fp8Mlp(nn.Module):
    """A transformer's feed-forward layers, without the attention between them."""

    dot_general_cls: type[nn.Module]
    hidden: int = 14336
    layers: int = 3

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dense = functools.partial(
            nn.Dense, use_bias=False, dtype=DTYPE, dot_general_cls=self.dot_general_cls
        )
        for _ in range(self.layers):
            hidden = nn.gelu(dense(self.hidden)(norm(x)))
            x += dense(x.shape[-1])(hidden)
        return x


def quantized(variables: Any, dtype: Any = jnp.int8, group: int | None = None) -> Any:
    """Rounds each dense layer's kernel, and adds a scale for each column or each `group` of one."""
    arrays, largest = traverse_util.flatten_dict(variables), jnp.iinfo(dtype).max
    for (*layer, name), kernel in list(arrays.items()):
        if name == "kernel":
            *stack, inputs, outputs = kernel.shape
            groups = kernel.reshape(*stack, -1, group or inputs, outputs)
            scale = jnp.abs(groups).max(axis=-2, keepdims=True) / largest
            values = jnp.round(groups.astype(jnp.float32) / scale).clip(-largest, largest)
            arrays[*layer, "kernel"] = values.astype(dtype).reshape(kernel.shape)
            arrays[*layer, "scale"] = scale.squeeze(-2 if group else (-3, -2))
    return traverse_util.unflatten_dict(arrays)


def quantized_dense(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Under `nn.intercept_methods`, this has dense layers read `quantized` variables."""
    if not isinstance(context.module, nn.Dense) or context.method_name != "__call__":
        return method(*args, **kwargs)
    (x,), weights = args, context.module.variables["params"]
    kernel, scale = weights["kernel"].astype(DTYPE), weights["scale"]
    if scale.ndim == 1:
        return (x @ kernel) * scale
    groups = kernel.reshape(len(scale), -1, kernel.shape[1])
    return x @ (groups * scale[:, None]).reshape(kernel.shape)
