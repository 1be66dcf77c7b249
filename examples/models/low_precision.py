"""Products in eight bits: training in flax's fp8, and inference with int8 weights."""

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


def quantized(variables: Any) -> Any:
    """Rounds each dense layer's kernel to int8, and adds a scale for each of its columns."""
    arrays = traverse_util.flatten_dict(variables)
    for (*layer, name), kernel in list(arrays.items()):
        if name == "kernel":
            scale = jnp.abs(kernel).max(axis=0) / 127
            values = jnp.round(kernel.astype(jnp.float32) / scale).clip(-127, 127)
            arrays[*layer, "kernel"], arrays[*layer, "scale"] = values.astype(jnp.int8), scale
    return traverse_util.unflatten_dict(arrays)


def int8_dense(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Under `nn.intercept_methods`, this has dense layers read `quantized` variables."""
    if not isinstance(context.module, nn.Dense) or context.method_name != "__call__":
        return method(*args, **kwargs)
    (x,), weights = args, context.module.variables["params"]
    return (x @ weights["kernel"].astype(DTYPE)) * weights["scale"]
