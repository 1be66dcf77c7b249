"""Each kind of product is moved to our op, with its values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_gpumem as gm
from tests.accelerate.checks import EXPERTS, SIZES, W, X, compare, gradient, normal, ours
from tests.helpers import BF16, F32

pytestmark = pytest.mark.usefixtures("takes_all")


def convolve(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def into_float32(x, w):
    return jnp.dot(x, w, preferred_element_type=F32)


def batched(x, w):
    return jnp.einsum("bik,bjk->jbi", x, w)


FILTERS = normal(3, 3, 16, 8, dtype=BF16)
CASES = {
    "matrices": ("dot", jnp.matmul, X, W),
    "a vector": ("dot", jnp.matmul, X[0], W),
    "batched and transposed": ("dot", batched, normal(2, 4, 16), normal(2, 8, 16)),
    "regrouped rows": ("dot", lambda x, w: (x @ w).reshape(2, 4, 16), X, W),
    "regrouped columns": ("dot", lambda x, w: (x @ w).reshape(8, 2, 8), X, W),
    "a wider result": ("dot", into_float32, X.astype(BF16), W.astype(BF16)),
    "ragged rows": ("ragged_dot", lax.ragged_dot, X, EXPERTS, SIZES),
    "rows in no group": ("ragged_dot", lax.ragged_dot, X, EXPERTS, SIZES // 2),
    "convolution": ("conv", convolve, normal(1, 4, 4, 16, dtype=BF16), FILTERS),
}


@pytest.mark.parametrize("name", CASES)
def test_a_product_and_both_of_its_gradients_are_ours(name, takes_all):
    op, fn, *args = CASES[name]
    assert compare(fn, *args, under=gradient) == {op: 3}
    assert len(takes_all) == 3


@pytest.mark.parametrize("name", ["batched and transposed", "ragged rows"])
def test_the_products_of_jax_s_own_gradients_are_ours(name):
    op, fn, *args = CASES[name]

    def pulled_back(x, w, *routing):
        y, pull_back = jax.vjp(lambda x, w: fn(x, w, *routing), x, w)
        return pull_back(y)

    assert compare(pulled_back, *args) == {op: 3}


def test_a_transposition_of_the_result_costs_nothing():
    jaxpr = jax.make_jaxpr(gm.accelerate(batched))(normal(2, 4, 16), normal(2, 8, 16))
    assert [x.primitive.name for x in jaxpr.eqns] == ["gpumem_dot"]


def test_empty_products():
    def fn(x, w):
        return jnp.tanh((x @ w[:, :0]).reshape(3, 0)), x[:, :0] @ w[:0] + 1

    assert compare(fn, X, W) == {"fused": 1}


def test_a_product_that_is_not_used_is_dropped():
    assert ours(gm.accelerate(lambda x, w: (x @ w, np.float32(2) * x)[1]), X, W) == {}
