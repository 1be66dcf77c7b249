"""The example models, with and without accelerate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from examples.models import steps
from tests.accelerate.checks import assert_close, ours_in, side_by_side

pytestmark = pytest.mark.slow


def made_up(shapes):
    """Weights, caches and tokens alike. That is quicker than compiling the initialisers."""
    random = np.random.default_rng(0)

    def array(x):
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        values = random.normal(0, 0.125, x.shape) if is_float else random.integers(99, size=x.shape)
        return values.astype(x.dtype)

    return jax.tree.map(array, shapes)


@pytest.mark.parametrize(
    ("name", "ops"),
    [
        ("gpt2", {"attention", "dot", "fused", "segment_sum"}),
        ("llama block", {"attention", "dot", "fused", "gate"}),
        ("experts", {"attention", "dot", "fused", "gate", "ragged_dot", "segment_sum"}),
        ("decode", {"attention", "dot", "fused", "gate"}),
    ],
)
def test_a_step_gives_the_same_loss_and_gradients(name, ops, takes_all):
    workload, key = steps.SMALL[name], jax.random.key(0)
    first, second = jax.eval_shape(workload.initial_state, key)
    # With moments of zero, the first of the new ones are in proportion to the gradients.
    state = made_up(first), jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), second)
    batch = made_up(jax.eval_shape(workload.batch, key))

    def telling(step):
        """The loss, and the gradients or the cache. The rest takes as long again to compile."""

        def function(*args):
            (first, second), loss = step(*args)
            return loss, first["cache"] if name == "decode" else second[0].mu

        return function

    fast = jax.jit(gm.accelerate(workload.step))
    found, expected = side_by_side(telling(fast), telling(workload.step), state, batch)
    assert ours_in(fast.trace(state, batch).jaxpr).keys() >= ops
    assert_close(found[0], expected[0], 1e-4)
    assert_close(found[1], expected[1], 3e-2)
