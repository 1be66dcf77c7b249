"""A Llama-style decoder: RMS norms, rotary grouped-query attention and a SwiGLU."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

DTYPE = jnp.bfloat16


def dense(features: int, x: jax.Array) -> jax.Array:
    return nn.Dense(features, use_bias=False, dtype=DTYPE)(x)


def norm(x: jax.Array) -> jax.Array:
    return nn.RMSNorm(dtype=DTYPE)(x)


def rotated(x: jax.Array, places: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = places[:, None, None] * 10_000 ** (-jnp.arange(half) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1, x.dtype)


class Attention(nn.Module):
    heads: int
    key_heads: int
    cache_length: int = 0
    """If it is not 0, each call adds one token to the collection "cache"."""

    @nn.compact
    def __call__(self, x: jax.Array, start: Any = 0) -> jax.Array:
        batch, length, width = x.shape
        depth, places = width // self.heads, start + jnp.arange(length)
        q, k, v = (
            dense(heads * depth, x).reshape(batch, length, heads, depth)
            for heads in (self.heads, self.key_heads, self.key_heads)
        )
        q, k = rotated(q, places), rotated(k, places)
        if self.cache_length:
            k, v = self.cached("keys", k, start), self.cached("values", v, start)
        return dense(width, self.attend(q, k, v, places).reshape(x.shape))

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, places: jax.Array) -> jax.Array:
        visible = jnp.arange(k.shape[1]) <= places[:, None]
        return jax.nn.dot_product_attention(q, k, v, mask=visible)

    def cached(self, name: str, new: jax.Array, start: Any) -> jax.Array:
        shape = (len(new), self.cache_length, *new.shape[2:])
        cache = self.variable("cache", name, jnp.zeros, shape, new.dtype)
        cache.value = lax.dynamic_update_slice_in_dim(cache.value, new, start, axis=1)
        return cache.value


class Block(nn.Module):
    """The defaults, with a width of 4096, are those of Llama 3 8B."""

    heads: int = 32
    key_heads: int = 8
    hidden: int = 14336
    cache_length: int = 0

    @nn.compact
    def __call__(self, x: jax.Array, start: Any = 0) -> jax.Array:
        x += Attention(self.heads, self.key_heads, self.cache_length)(norm(x), start)
        y = norm(x)
        return x + dense(x.shape[-1], nn.silu(dense(self.hidden, y)) * dense(self.hidden, y))


class Decoder(nn.Module):
    block: Block
    """Each layer is a copy of it."""
    vocabulary: int = 32000
    width: int = 4096
    layers: int = 8
    prompt_length: int = 0
    """The benchmark decodes from this place to the end of the cache, over and over."""

    @nn.compact
    def __call__(self, tokens: jax.Array, start: Any = 0) -> jax.Array:
        x = nn.Embed(self.vocabulary, self.width, DTYPE)(tokens)
        for layer in range(self.layers):
            x = self.block.copy(name=f"layer_{layer}")(x, start)
        return dense(self.vocabulary, norm(x))


class StackedDecoder(Decoder):
    """Its layers are one loop, over stacks of weights and of caches."""

    @nn.compact
    def __call__(self, tokens: jax.Array, start: Any = 0) -> jax.Array:
        layers = nn.scan(
            lambda block, x: (block(x, start), None),
            variable_axes={"params": 0, "cache": 0},
            split_rngs={"params": True},
            length=self.layers,
        )
        x, _ = layers(self.block, nn.Embed(self.vocabulary, self.width, DTYPE)(tokens))
        return dense(self.vocabulary, norm(x))


class ScannedDecoder(nn.Module):
    """For training: its layers are one loop, and each is computed again in the backward pass.

    The defaults are those of Llama 3.2 1B, whose embedding also makes the logits.
    """

    block: Block = Block(heads=32, key_heads=8, hidden=8192)
    vocabulary: int = 128256
    width: int = 2048
    layers: int = 16

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        words = nn.Embed(self.vocabulary, self.width, DTYPE)
        layers = nn.scan(
            nn.remat(lambda block, x: (block(x), None)),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=self.layers,
        )
        x, _ = layers(self.block, words(tokens))
        return words.attend(norm(x))
