"""GPT-2, with the names that its published weights have."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

_WEIGHTS = nn.initializers.normal(0.02)


class Block(nn.Module):
    heads: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]

        def dense(name: str, features: int, x: jax.Array) -> jax.Array:
            return nn.Dense(features, dtype=self.dtype, kernel_init=_WEIGHTS, name=name)(x)

        def norm(name: str, x: jax.Array) -> jax.Array:
            return nn.LayerNorm(1e-5, dtype=self.dtype, name=name)(x)

        qkv = dense("attn.c_attn", 3 * width, norm("ln_1", x))
        q, k, v = (y.reshape(*x.shape[:2], self.heads, -1) for y in jnp.split(qkv, 3, axis=-1))
        attended = self.attend(q, k, v, nn.make_causal_mask(x[:1, :, 0]))
        x += dense("attn.c_proj", width, attended.reshape(x.shape))
        hidden = nn.gelu(dense("mlp.c_fc", 4 * width, norm("ln_2", x)))
        return x + dense("mlp.c_proj", width, hidden)

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, causal: jax.Array) -> jax.Array:
        return nn.dot_product_attention(q, k, v, mask=causal)


class Gpt2(nn.Module):
    """The defaults are those of GPT-2 small."""

    vocabulary: int = 50257
    context: int = 1024
    width: int = 768
    heads: int = 12
    layers: int = 12
    dtype: Any = jnp.bfloat16

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        words, places = (
            nn.Embed(size, self.width, self.dtype, embedding_init=_WEIGHTS, name=name)
            for name, size in (("wte", self.vocabulary), ("wpe", self.context))
        )
        x = words(tokens) + places(jnp.arange(tokens.shape[1]))
        for layer in range(self.layers):
            x = Block(self.heads, self.dtype, name=f"h.{layer}")(x)
        return words.attend(nn.LayerNorm(1e-5, dtype=self.dtype, name="ln_f")(x))


def from_published(model: Gpt2, tensors: Mapping[str, Any]) -> Any:
    """The model's variables, from the contents of its `model.safetensors`."""
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 1), int))["params"]

    def tensor(path: Any, _: Any) -> jax.Array:
        *layer, kind = path
        return jnp.asarray(tensors[".".join([*layer, "bias" if kind == "bias" else "weight"])])

    return {"params": traverse_util.path_aware_map(tensor, shapes)}
