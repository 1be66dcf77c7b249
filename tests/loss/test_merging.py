"""Under `accelerate`, one pass gives the losses and their gradients wherever it can."""

import jax
import jax.numpy as jnp
import pytest

import jax_gpumem as gm
from tests.helpers import on_cpu
from tests.loss.checks import assert_close, inputs, normal, products_in

X, W, LABELS = inputs()


def losses(x, w, labels=LABELS, **keywords):
    return gm.linear_cross_entropy(x, w, labels, chunk_size=8, **keywords)


def masked(x, w):
    found, argmax = losses(x, w, return_argmax=True)
    mask = normal(2, 11) > 0
    return (found * mask).sum() / mask.sum(), (argmax == LABELS).mean()


def clipped_ratio(x, w):
    """As in policy optimisation, where a row's cotangent depends on its own loss."""
    ratio, advantage = jnp.exp(3.7 - losses(x, w, z_loss=0.01)).reshape(22), normal(22)
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage).mean(), ()


def by_sequence(x, w):
    return jax.nn.softplus(losses(x, w).sum(1) - 40).sum(), ()


def transposed(x, w):
    found = losses(x[:, :2], w, LABELS[:, :2])
    return (found * found.T).sum(), ()


def transposed_by_a_broadcast(x, w):
    found = losses(x[:, :2], w, LABELS[:, :2])
    weights = jax.lax.broadcast_in_dim(jax.lax.stop_gradient(found), (1, 2, 2), (2, 1))
    return (found * weights.reshape(2, 2)).sum(), ()


def crossed(x, w):
    """Each loss weighs the other, so only one can wait for its cotangents."""
    return (losses(x, w) * losses(2 * x, w)).sum(), ()


@pytest.mark.parametrize(
    ("objective", "products"),
    [
        (masked, 3),
        (clipped_ratio, 3),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in (
                (by_sequence, 4),
                (transposed, 4),
                (transposed_by_a_broadcast, 4),
                (crossed, 7),
            )
        ),
    ],
)
def test_the_forward_pass_goes_unless_a_cotangent_needs_other_rows(objective, products):
    step = jax.value_and_grad(objective, (0, 1), has_aux=True)
    with jax.default_device(jax.devices("cpu")[0]):
        assert products_in(gm.accelerate(step), X, W) == products
    assert_close(on_cpu(gm.accelerate(step), X, W), on_cpu(step, X, W))


@pytest.mark.slow
def test_a_merged_pass_can_be_transformed_again():
    def again(step):
        def function(x, w):
            mapped = jax.vmap(step, (0, None))(jnp.stack([x, -x]), w)
            return mapped, jax.jvp(step, (x, w), (x, w))

        return on_cpu(function, X, W)

    step = jax.value_and_grad(lambda *xs: clipped_ratio(*xs)[0])
    assert_close(again(gm.accelerate(step)), again(step))
