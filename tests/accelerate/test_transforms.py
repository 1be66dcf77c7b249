"""JAX's transformations, applied to an accelerated function and within one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_gpumem as gm
from tests.accelerate.checks import (
    BIAS,
    EXPERTS,
    SIZES,
    V,
    W,
    X,
    compare,
    gradient,
    layer,
    ours,
)
from tests.helpers import BF16

pytestmark = pytest.mark.usefixtures("takes_all")


def gate(x, w, v, bias):
    return jax.nn.silu(x @ w + bias) * (x @ v)


def forward_derivative(fn):
    return lambda *args: jax.jvp(fn, args, tuple(jnp.cos(x) for x in args))


def transposed(fn):
    return lambda x: jax.linear_transpose(fn, x)(jnp.cos(fn(x)))


def test_grad_outside():
    assert compare(gate, X, W, V, BIAS, under=gradient) == {"gate": 1, "dot": 4}


def test_grad_inside():
    found = compare(gradient(gate), X, W, V, BIAS)
    assert found == {"gate": 1, "dot": 3, "fused": 1}


def test_grad_by_an_operand_of_the_epilogue_alone():
    x = jnp.asarray(X)
    assert compare(lambda bias: gate(x, W, V, bias), BIAS, under=gradient) == {"gate": 1}


def test_grad_outside_a_narrower_result_runs_the_epilogue_apart():
    def fn(x, w):
        return layer(x, w).astype(BF16)

    assert ours(gm.accelerate(fn), X, W) == {"fused": 1}
    assert compare(fn, X, W, under=gradient) == {"dot": 3}


def test_a_gradient_is_zero_where_jax_s_is_though_the_slope_is_infinite():
    def fn(x, w):
        y = x @ w
        return jnp.where(y > 0, jnp.sqrt(jnp.where(y > 0, y, 0)), 0) * lax.stop_gradient(y)

    assert np.isfinite(jax.jit(gradient(fn))(X, W)[1][1]).all()
    assert compare(fn, X, W, under=gradient, tolerance=1e-4) == {"fused": 1, "dot": 2}


def test_jvp():
    assert compare(gate, X, W, V, BIAS, under=forward_derivative) == {"gate": 1, "dot": 4}
    assert "fused" in compare(forward_derivative(layer), X, W)


@pytest.mark.slow
def test_second_order():
    assert compare(layer, X, W, under=lambda fn: gradient(gradient(fn)))["fused"] == 1
    assert "fused" in compare(gradient(layer), X, W, under=gradient, tolerance=1e-4)


@pytest.mark.parametrize(
    ("axes", "expected"),
    [
        ((1, None, None, None), {"gate": 1}),
        ((0, 2, 2, 0), {"gate": 1}),
        ((None, 0, None, None), {"dot": 2}),
        ((None, None, None, 1), {"dot": 2}),
    ],
)
def test_vmap(axes, expected):
    pairs = zip((X, W, V, BIAS), axes, strict=True)
    args = [x if axis is None else np.stack([x, -x], axis) for x, axis in pairs]
    assert compare(gate, *args, under=lambda fn: jax.vmap(fn, axes)) == expected


def test_collectives_of_a_vmap_outside():
    def fn(x):
        return lax.psum(jnp.tanh(lax.axis_index("batch") + x @ W), "batch")

    found = compare(fn, X.reshape(2, 4, 16), under=lambda fn: jax.vmap(fn, axis_name="batch"))
    assert found == {"fused": 1}


def test_linear_transpose():
    def fn(x):
        rows = x[np.array([3, 3, 0, 1, 7, 2, 2, 5])]
        return (x @ W) * BIAS - x @ V + 2 * lax.ragged_dot(rows, EXPERTS, SIZES)

    assert ours(gm.accelerate(fn), X) == {"gate": 1, "fused": 1, "take": 1}
    assert compare(fn, X, under=transposed).keys() >= {"dot", "ragged_dot"}


def test_linear_transpose_where_one_kernel_makes_a_value_and_its_tangent():
    def fn(tangent):
        return jax.jvp(lambda w: layer(layer(X, w), w), (W,), (tangent,))[1]

    assert "gate" in ours(gm.accelerate(fn), V)
    compare(fn, V, under=transposed)
