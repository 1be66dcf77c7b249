"""A mixture-of-experts layer, in which each token visits its two best experts, and its training."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm

TOKENS, WIDTH, EXPERT_WIDTH, EXPERTS, TOP_K = 128, 64, 128, 8, 2
STEPS, LEARNING_RATE = 20, 0.2


class Weights(NamedTuple):
    router: jax.Array  # [WIDTH, EXPERTS]
    gate: jax.Array  # [EXPERTS, WIDTH, EXPERT_WIDTH]
    up: jax.Array  # [EXPERTS, WIDTH, EXPERT_WIDTH]
    down: jax.Array  # [EXPERTS, EXPERT_WIDTH, WIDTH]


def route(x: jax.Array, router: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Makes a row of each visit, and sorts the rows by expert.

    Returns each row's token, the logarithm of its share of that token's output, and how many rows
    each expert has.
    """
    logits = jnp.matmul(x, router, preferred_element_type=jnp.float32)
    best_logits, expert = jax.lax.top_k(logits, TOP_K)
    order = jnp.argsort(expert.ravel(), stable=True)
    log_share = jax.nn.log_softmax(best_logits).ravel()[order]
    # `bincount` is a scatter, in which the rows would queue for a few counters.
    sizes = (expert.reshape(-1, 1) == jnp.arange(EXPERTS)).sum(axis=0)
    return order // TOP_K, log_share, sizes


def expert_layer(weights: Weights, x: jax.Array) -> jax.Array:
    """`x` and the result are [tokens, WIDTH]."""
    token, log_share, sizes = route(x, weights.router)

    def activation(gate: jax.Array) -> jax.Array:
        # The last product is linear, so the shares can be applied here, at no extra pass. The
        # derivative by a logarithm is the result itself, so the kernel writes one array fewer.
        return jax.nn.silu(gate) * jnp.exp(log_share[:, None])

    hidden = gm.gated_ragged_dot(
        x, weights.gate, weights.up, sizes, lhs_indices=token, activation=activation
    )
    return gm.summed_ragged_dot(hidden, weights.down, sizes, token, len(x))


def initial_weights(random: np.random.Generator) -> Weights:
    up, down = (EXPERTS, WIDTH, EXPERT_WIDTH), (EXPERTS, EXPERT_WIDTH, WIDTH)
    shapes = (WIDTH, EXPERTS), up, up, down
    return Weights(*(jnp.asarray(random.normal(0, shape[-2] ** -0.5, shape)) for shape in shapes))


@jax.jit
def train_step(weights: Weights, x: jax.Array, target: jax.Array) -> tuple[Weights, jax.Array]:
    """The weights stay in float32, where small updates survive. The layer runs in bfloat16."""

    def loss_of(weights: Weights) -> jax.Array:
        y = expert_layer(*jax.tree.map(lambda array: array.astype(jnp.bfloat16), (weights, x)))
        return ((y - target) ** 2).sum(axis=1).mean()

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, weights, gradients), loss


if __name__ == "__main__":
    random = np.random.default_rng(0)
    weights = initial_weights(random)
    x = jnp.asarray(random.normal(size=(TOKENS, WIDTH)))
    target = jnp.sin(x)
    for step in range(STEPS + 1):
        weights, loss = train_step(weights, x, target)
        if step % 5 == 0:
            print(f"step {step:2}: loss {loss:.3f}")
