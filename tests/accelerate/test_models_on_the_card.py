"""The example models at their full widths, where `accelerate` chooses the kernels by itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from examples.models import experts, gpt2, llama, steps

pytestmark = pytest.mark.gpu

# With the ops that must run on our kernels.
TRAINED = {
    "gpt2": (
        steps.language_modelling(gpt2.Gpt2(layers=1), 8, 512),
        {"dot_general", "dot_product_attention", "fused_matmul", "linear_cross_entropy"},
    ),
    "llama block": (
        steps.regression(llama.Block(hidden=4096), (4, 512, 4096)),
        {"dot_product_attention", "fused_matmul", "gated_matmul", "rotary_projection"},
    ),
    "experts": (
        steps.language_modelling(experts.MixtureOfExperts(layers=1, experts=4), 4, 512),
        {"gated_ragged_dot", "fused_ragged_dot", "ragged_dot_general"},
    ),
}


def both_ways(workload, ops):
    key = jax.random.key(0)
    arguments = jax.jit(workload.initial_state)(key), jax.jit(workload.batch)(key)
    ours = gm.accelerate(workload.step)
    assert ops <= {x.op for x in gm.explain(ours, *arguments) if x.implementation == "cuda"}
    options = {"xla_gpu_autotune_level": 0}
    return [jax.jit(step, compiler_options=options)(*arguments) for step in (ours, workload.step)]


def assert_close(path, actual, expected):
    """In each element, and more closely on average. The arithmetic is in bfloat16."""
    actual, expected = (np.asarray(x, np.float32) for x in (actual, expected))
    error, size, name = abs(actual - expected), abs(expected), jax.tree_util.keystr(path)
    assert error.max() <= 0.1 * size.max(), name
    assert error.mean() <= 0.03 * size.mean(), name


@pytest.mark.parametrize("name", TRAINED)
def test_each_gradient_equals_the_plain_one(name):
    ((_, ours), our_loss), ((_, plain), loss) = both_ways(*TRAINED[name])
    assert our_loss == pytest.approx(float(loss), rel=1e-3)
    # After one step, Adam's first moment is a tenth of the gradient.
    assert all(jnp.any(x) for x in jax.tree.leaves(plain[0].mu))
    jax.tree.map_with_path(assert_close, ours[0].mu, plain[0].mu)


def test_decoding_fills_the_same_cache():
    workload = steps.decoding(llama.Decoder(llama.Block(cache_length=1024), layers=2), 16)
    ((ours, _), our_loss), ((plain, _), loss) = both_ways(workload, {"gated_matmul"})
    assert our_loss == pytest.approx(float(loss), rel=1e-3)
    jax.tree.map_with_path(assert_close, ours["cache"], plain["cache"])
