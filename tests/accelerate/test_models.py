"""The example models, with and without accelerate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import errors, hf_hub_download
from safetensors import numpy as safetensors

import jax_gpumem as gm
from examples.models import gpt2, steps
from tests.accelerate.checks import assert_close, normal, ours_in, side_by_side
from tests.helpers import BF16

pytestmark = pytest.mark.slow


def made_up(shape):
    """Weights, moments and caches alike. That is quicker than compiling the initialisers."""
    if not jnp.issubdtype(shape.dtype, jnp.floating):
        return np.ones(shape.shape, shape.dtype)
    return normal(*shape.shape, dtype=shape.dtype) / 4


@pytest.mark.parametrize(
    ("name", "ops"),
    [
        ("gpt2", {"dot", "fused", "segment_sum"}),
        ("llama block", {"dot", "fused", "gate"}),
        ("experts", {"dot", "fused", "gate", "ragged_dot", "segment_sum"}),
        ("decode", {"dot", "fused", "gate"}),
    ],
)
def test_a_step_gives_the_same_loss_and_gradients(name, ops, takes_all):
    workload, key = steps.SMALL[name], jax.random.key(0)
    first, second = jax.eval_shape(workload.initial_state, key)
    # With moments of zero, the first of the new ones are in proportion to the gradients.
    state = jax.tree.map(made_up, first), jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), second)
    shapes = jax.eval_shape(workload.batch, key)
    batch = jax.tree.map(
        lambda x: made_up(x) if x.dtype == BF16 else np.arange(x.size).reshape(x.shape) * 7 % 97,
        shapes,
    )

    def telling(step):
        """The loss, and the gradients or the cache. The rest takes as long again to compile."""

        def function(*args):
            (first, second), loss = step(*args)
            return loss, first["cache"] if name == "decode" else second[0].mu

        return function

    fast = jax.jit(gm.accelerate(workload.step))
    found, expected = side_by_side(telling(fast), telling(workload.step), state, batch)
    assert ours_in(fast.trace(state, batch).jaxpr).keys() >= ops
    assert_close(found[0], expected[0], 1e-3)
    assert_close(found[1], expected[1], 5e-2)


def test_gpt2_with_its_published_weights_gives_the_same_logits():
    try:
        path = hf_hub_download("openai-community/gpt2", "model.safetensors")
    except errors.LocalEntryNotFoundError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
    model = gpt2.Gpt2(dtype=jnp.float32)
    variables = gpt2.from_published(model, safetensors.load_file(path))
    # "1, 2, 3, 4, 5,", which goes on with " 6".
    tokens, six = np.array([[16, 11, 362, 11, 513, 11, 604, 11, 642, 11]]), 718

    traced = jax.jit(gm.accelerate(model.apply)).trace(variables, tokens)
    found = ours_in(traced.jaxpr)
    assert found["fused"] >= 4 * model.layers
    logits = traced.lower().compile()(variables, tokens)
    assert_close(logits, jax.jit(model.apply)(variables, tokens), 1e-6)
    assert jax.nn.softmax(logits[0, -1])[six] > 0.5
