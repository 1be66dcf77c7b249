"""A small language model whose feed-forward layers are mixtures of SwiGLU experts."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from .llama import DTYPE, Attention, dense, norm


class Experts(nn.Module):
    """No token is dropped: the rows are sorted by expert, and multiplied in ragged groups."""

    count: int
    chosen: int
    hidden: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        tokens = x.reshape(-1, width := x.shape[-1])
        scores, experts = lax.top_k(nn.Dense(self.count, use_bias=False)(tokens), self.chosen)
        order = jnp.argsort(experts.ravel())
        token, share = order // self.chosen, nn.softmax(scores).ravel()[order].astype(DTYPE)
        sizes = jnp.bincount(experts.ravel(), length=self.count)

        def by_expert(name: str, features: int, rows: jax.Array) -> jax.Array:
            shape = self.count, rows.shape[1], features
            weights = self.param(name, nn.initializers.lecun_normal(batch_axis=0), shape)
            return self.multiply(rows, weights.astype(DTYPE), sizes)

        rows = tokens[token]
        hidden = nn.silu(by_expert("gate", self.hidden, rows)) * by_expert("up", self.hidden, rows)
        outputs = by_expert("down", width, hidden) * share[:, None]
        return jax.ops.segment_sum(outputs, token, len(tokens)).reshape(x.shape)

    def multiply(self, rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        return lax.ragged_dot(rows, weights, sizes)


class MixtureOfExperts(nn.Module):
    vocabulary: int = 32000
    width: int = 1024
    heads: int = 8
    layers: int = 4
    experts: int = 32
    chosen: int = 4
    hidden: int = 512

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.vocabulary, self.width, DTYPE)(tokens)
        for _ in range(self.layers):
            x += Attention(self.heads, self.heads)(norm(x))
            x += Experts(self.experts, self.chosen, self.hidden)(norm(x))
        return dense(self.vocabulary, norm(x))
