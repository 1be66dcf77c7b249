"""Sizes at which each CTA takes many tiles, which only a card can run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.attention.checks import assert_close, inputs, ours, with_gradients
from tests.helpers import BF16

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("size", "queries"), [(64, 1000), (128, 1000), (256, 1000), (128, 2)])
def test_left_padded_batches_agree_with_xla_and_repeat_their_bits(size, queries):
    """Their first rows see no key, so some tiles of most CTAs are done again."""
    batch = 8 if queries > 2 else 160
    arrays = [*map(jnp.asarray, inputs(BF16, batch, queries, 1000, 8, 2, size))]
    padding = jnp.asarray(np.arange(batch) * 137 % 1100)

    def attend(implementation):
        def visible(b, h, i, j):
            return (j <= i + 1000 - queries) & (j >= padding[b])

        return jax.jit(with_gradients(functools.partial(ours(implementation), mask_fn=visible)))

    on_cuda = attend("cuda")
    first = on_cuda(*arrays)
    assert_close(first, attend("xla")(*arrays))
    for _ in range(10):
        assert all((x == y).all() for x, y in zip(on_cuda(*arrays), first, strict=True))


def test_a_length_of_131072_runs_forward_and_backward():
    length, tail = 131072, 256
    q, k, v = map(jnp.asarray, inputs(BF16, 1, length, length, 2, 1, 128))
    cotangent = jnp.zeros_like(q).at[:, -tail:].set(q[:, :tail])

    @jax.jit
    def whole(q, k, v, cotangent):
        out, pull_back = jax.vjp(functools.partial(ours("cuda"), is_causal=True), q, k, v)
        dq, dk, dv = pull_back(cotangent)
        return out[:, -tail:], dq[:, -tail:], dk, dv

    @jax.jit
    def last_queries(q, k, v, cotangent):
        mask = jnp.arange(length) <= jnp.arange(length - tail, length)[:, None]
        attend = functools.partial(jax.nn.dot_product_attention, mask=mask)
        out, pull_back = jax.vjp(attend, q[:, -tail:], k, v)
        return out, *pull_back(cotangent[:, -tail:])

    assert_close(whole(q, k, v, cotangent), last_queries(q, k, v, cotangent))
