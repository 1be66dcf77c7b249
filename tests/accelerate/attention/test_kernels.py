"""What `accelerate` finds runs on the CUDA kernels, on the card or in the simulator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from tests.accelerate.attention.checks import by_hand, causal, inputs
from tests.accelerate.checks import assert_close, gradient
from tests.helpers import F32

pytestmark = pytest.mark.slow

LENGTH = 24


def test_a_padded_bias_from_outside_grad_gives_the_plain_gradients(place):
    def step(q, k, v, is_real):
        bias = jnp.where(causal(LENGTH, LENGTH) & is_real[:, None, None], 0, np.finfo(F32).min)
        return gradient(lambda *xs: by_hand(*xs, lambda s: s + bias))(q, k, v)

    arguments = *inputs(queries=LENGTH, keys=LENGTH), np.arange(LENGTH) >= np.array([[0], [5]])
    fast = jax.jit(gm.accelerate(step))
    found = [(x.op, x.implementation) for x in gm.explain(fast, *arguments)]
    assert found == [("dot_product_attention", "cuda")] * 2
    assert_close(fast(*arguments)[1], jax.jit(step)(*arguments)[1], 3e-2)
