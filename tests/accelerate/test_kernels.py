"""Accelerated functions on the real kernels, simulated or on the card."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_gpumem as gm
from tests.helpers import BF16, assert_same, integers, on_cpu

pytestmark = pytest.mark.slow

# Sums of these are whole numbers that bfloat16 holds, so every order of rounding agrees.
X, W, V = (integers(shape, BF16, i, 1) for i, shape in enumerate([(24, 16), (16, 16), (16, 16)]))
BIAS = integers((16,), BF16, 3, 1)


def run(fn, *args, ops):
    entries = gm.explain(fn, *args)
    assert [(x.op, x.implementation) for x in entries] == [(op, "cuda") for op in ops]
    return jax.jit(fn)(*args)


def test_a_gated_mlp_with_a_residual(place):
    def fn(x, w, v, bias):
        hidden = jnp.clip(jax.nn.relu(x @ w + bias) * (x @ v), -8, 8)
        return x + hidden @ w

    found = run(gm.accelerate(fn), X, W, V, BIAS, ops=["gated_matmul", "fused_matmul"])
    assert_same(found, on_cpu(fn, X, W, V, BIAS))


def test_a_ragged_gate_s_kernel_writes_its_products_for_a_gradient_outside(place):
    experts, sizes = np.stack([W, V, -W]), np.array([9, 0, 12], np.int32)

    def fn(x, bias):
        gate, up = (lax.ragged_dot(x, w, sizes) for w in (experts, experts[::-1]))
        return jax.nn.relu(gate + bias) * up

    def by_bias(fn):
        def function(x, bias):
            y, pull_back = jax.vjp(lambda bias: fn(x, bias), bias)
            return y, pull_back(jnp.sign(x))

        return function

    found = run(by_bias(gm.accelerate(fn)), X, BIAS, ops=["gated_ragged_dot"])
    assert_same(found, on_cpu(by_bias(fn), X, BIAS))


@pytest.mark.gpu
def test_an_embedding_s_gradient_and_a_convolution():
    ids, filters = np.arange(24, dtype=np.int32) % 7 - 2, integers((3, 3, 16, 16), BF16, 4, 1)

    def fn(x, table, ids, filters):
        (by_table,) = jax.vjp(lambda table: table[ids], table)[1](x)
        numbers, images = ("NHWC", "HWIO", "NHWC"), x.reshape(1, 4, 6, 16)
        return by_table, lax.conv_general_dilated(
            images, filters, (1, 1), "SAME", None, None, numbers
        )

    with gm.options(implementation="cuda"):
        ops = "scatter_reduce", "conv_general_dilated"
        found = run(gm.accelerate(fn), X, W, ids, filters, ops=ops)
    assert_same(found, on_cpu(fn, X, W, ids, filters))
