"""Layers of a language model, each drawn from the ways in which people write it.

A drawing returns its weights and `apply(weights, x, batch)`, which computes in the dtype of `x`.
Every layer is continuous, so rounding moves its result only a little.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.helpers import BF16, F32

EXPERTS = 4


class Batch(NamedTuple):
    """Each array has a number for each token."""

    tokens: jax.Array
    labels: jax.Array
    documents: jax.Array
    experts: jax.Array


def one_of(rng, *options):
    return options[rng.integers(len(options))]


def matrix(rng, *shape):
    return (rng.normal(size=shape) / shape[-2] ** 0.5).astype(BF16)


def vector(rng, size, mean=0.0):
    return rng.normal(mean, 0.2, size).astype(BF16)


def norm(rng, width):
    is_centred, has_offset = rng.random(2) < 0.5
    divide = one_of(rng, lambda x, y: x * lax.rsqrt(y), lambda x, y: x / jnp.sqrt(y))
    rounds_before_scaling = rng.random() < 0.5

    def apply(weights, x, _):
        y = x.astype(F32)
        y = y - y.mean(-1, keepdims=True) if is_centred else y
        y = divide(y, jnp.square(y).mean(-1, keepdims=True) + 1e-5)
        y = (y.astype(x.dtype) if rounds_before_scaling else y) * weights["scale"]
        return (y + weights["offset"] if has_offset else y).astype(x.dtype)

    return {"scale": vector(rng, width, 1), "offset": vector(rng, width)}, apply


def rotated(x, is_interleaved):
    tokens, half = x.shape[1], x.shape[-1] // 2
    angles = jnp.arange(tokens)[:, None, None] * 100.0 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    if is_interleaved:
        even, odd = x[..., ::2], x[..., 1::2]
        pairs = jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
        return pairs.reshape(x.shape).astype(x.dtype)
    low, high = jnp.split(x.astype(F32), 2, axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


def same_document(batch):
    return batch.documents[:, None, :, None] == batch.documents[:, None, None, :]


# Of how far each key is behind each query. Every query sees itself.
MASKS = (
    lambda behind, batch: None,
    lambda behind, batch: behind >= 0,
    lambda behind, batch: (behind >= 0) & (behind < 9),
    lambda behind, batch: (behind >= 0) & same_document(batch),
    lambda behind, batch: same_document(batch),
)


def attention(rng, width):
    heads, group, size = one_of(rng, 2, 4), one_of(rng, 1, 2), one_of(rng, 32, 64)
    is_merged, is_rotary, has_head_norm, is_by_hand, has_cap = rng.random(5) < 0.5
    mask_of, fill = one_of(rng, *MASKS), one_of(rng, -1e9, -np.inf)
    head_weights, head_norm = norm(rng, size)
    edges = np.cumsum([heads, heads // group, heads // group]) * size

    def by_hand(q, k, v, mask):
        k, v = (jnp.repeat(x, group, axis=2) for x in (k, v))
        scores = jnp.einsum("btnh,bsnh->bnts", q, k).astype(F32) / size**0.5
        scores = 5 * jnp.tanh(scores / 5) if has_cap else scores
        scores = scores if mask is None else jnp.where(mask, scores, fill)
        return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores).astype(v.dtype), v)

    def apply(weights, x, batch):
        if is_merged:
            parts = jnp.split(x @ weights["merged"], edges[:-1], axis=-1)
        else:
            parts = [x @ weights[name] for name in "qkv"]
        q, k, v = (y.reshape(*x.shape[:2], -1, size) for y in parts)
        q = head_norm(weights["norm"], q, batch) if has_head_norm else q
        k = head_norm(weights["norm"], k, batch) if has_head_norm and not has_cap else k
        q, k = (rotated(y, is_interleaved=heads == 2) for y in (q, k)) if is_rotary else (q, k)
        positions = jnp.arange(x.shape[1])
        mask = mask_of((positions[:, None] - positions)[None, None], batch)
        y = (by_hand if is_by_hand else jax.nn.dot_product_attention)(q, k, v, mask=mask)
        return jnp.einsum("btnh,nhd->btd", y, weights["out"])

    merged = matrix(rng, width, edges[-1])
    weights = {"merged": merged}
    if not is_merged:
        weights = dict(zip("qkv", np.split(merged, edges[:-1], axis=1), strict=True))
    return weights | {"out": matrix(rng, heads, size, width), "norm": head_weights}, apply


def guarded_root(y):
    """The branch is NaN unless it sees the number that the comparison saw."""
    return y * lax.stop_gradient(jnp.where(y <= 0.5, jnp.sqrt(0.5 - y) ** 3, 0))


def guarded_logarithm(y):
    """Its gradient is NaN unless the branch that is not taken passes nothing back."""
    return jnp.where(y > 0, y * jnp.log(jnp.where(y > 0, y, 0) + 1), 0)


def guarded_fraction(y):
    fraction = lax.stop_gradient(y * 3.3 - jnp.floor(y * 3.3))
    return y + 0.1 * jnp.sqrt(fraction * (1 - fraction)) ** 3


ACTIVATIONS = (
    jax.nn.gelu,
    jax.nn.silu,
    jnp.tanh,
    lambda y: jax.nn.relu(y) ** 2,
    guarded_root,
    guarded_logarithm,
    guarded_fraction,
)


def feed_forward(rng, width):
    hidden, activation = one_of(rng, 72, 128, 200), one_of(rng, *ACTIVATIONS)
    is_gated, has_bias = rng.random(2) < 0.5

    def apply(weights, x, _):
        y = x @ weights["up"]
        y = activation(y + weights["up bias"] if has_bias else y)
        y = (y * (x @ weights["gate"]) if is_gated else y) @ weights["down"]
        return y + weights["down bias"] if has_bias else y

    weights = {name: matrix(rng, width, hidden) for name in ("up", "gate")}
    weights |= {"up bias": vector(rng, hidden), "down bias": vector(rng, width)}
    return weights | {"down": matrix(rng, hidden, width)}, apply


def experts(rng, width):
    """The batch names each token's expert, since a router's choice could turn on a rounding."""
    hidden, activation = one_of(rng, 64, 136), one_of(rng, *ACTIVATIONS)
    is_gated, scatters = rng.random(2) < 0.5

    def apply(weights, x, batch):
        order = jnp.argsort(batch.experts.ravel())
        sizes = jnp.bincount(batch.experts.ravel(), length=EXPERTS)
        rows = x.reshape(-1, width)[order]
        y = activation(lax.ragged_dot(rows, weights["up"], sizes))
        y = y * lax.ragged_dot(rows, weights["gate"], sizes) if is_gated else y
        y = lax.ragged_dot(y, weights["down"], sizes)
        y = jnp.zeros_like(y).at[order].add(y) if scatters else y[jnp.argsort(order)]
        return y.reshape(x.shape)

    weights = {name: matrix(rng, EXPERTS, width, hidden) for name in ("up", "gate")}
    return weights | {"down": matrix(rng, EXPERTS, hidden, width)}, apply


def quantised(rng, width):
    group, dtype = one_of(rng, 32, width), one_of(rng, jnp.int4, jnp.int8)
    values = rng.integers(-8, 8, (width // group, group, width)).astype(dtype)
    scales = np.abs(vector(rng, (width // group, 1, width), 1)) / 64

    def apply(weights, x, _):
        frozen = weights["values"].astype(x.dtype) * lax.stop_gradient(weights["scales"])
        return jnp.tanh(x @ frozen.reshape(width, width))

    return {"values": values, "scales": scales.astype(BF16)}, apply


def by_log_softmax(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]


def by_logsumexp(logits, labels):
    picked = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    total = jax.nn.logsumexp(logits, -1)
    return total - picked + 1e-2 * total**2


def by_one_hot(logits, labels):
    return -(jax.nn.one_hot(labels, logits.shape[-1]) * jax.nn.log_softmax(logits)).sum(-1)


def cross_entropy(rng, classes):
    """Its `apply` also takes the matrix of classes, and gives each token's loss."""
    form = one_of(rng, by_log_softmax, by_logsumexp, by_one_hot)
    has_bias, has_cap, is_shifted = rng.random(3) < 0.4

    def apply(weights, x, batch, table):
        logits = x @ table.T
        logits = (logits + weights["bias"] if has_bias else logits).astype(F32)
        logits = 8 * jnp.tanh(logits / 8) if has_cap else logits
        if is_shifted:
            return form(logits[:, :-1], batch.tokens[:, 1:])
        return jnp.where(batch.labels < 0, 0, form(logits, jnp.maximum(batch.labels, 0)))

    return {"bias": vector(rng, classes)}, apply
