"""Training and decoding steps, on made-up data that can be learnt.

Weights are trained in float32 by AdamW, and the arithmetic is in bfloat16.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from . import experts, gpt2, llama


class Workload(NamedTuple):
    initial_state: Callable[[jax.Array], Any]
    batch: Callable[[jax.Array], Any]
    """Both take a random key."""
    step: Callable[[Any, Any], tuple[Any, jax.Array]]
    """From a state and a batch, to the next state and the loss."""


def sentences(key: jax.Array, shape: tuple[int, int], vocabulary: int) -> jax.Array:
    """Tokens by Zipf's law, of which every other one follows from the one before."""
    tokens = (vocabulary ** jax.random.uniform(key, shape)).astype(jnp.int32) - 1
    successors = (3 * jnp.roll(tokens, 1, axis=1) + 1) % vocabulary
    return jnp.where(jnp.arange(shape[1]) % 2, successors, tokens)


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), targets).mean()


def training(
    model: nn.Module, batch: Callable[[jax.Array], Any], loss: Callable[..., jax.Array]
) -> Workload:
    """A batch is the model's input and its target."""
    optimizer = optax.adamw(optax.linear_schedule(0, 3e-4, 50))

    def initial_state(key: jax.Array) -> Any:
        weights = model.init(key, batch(key)[0])
        return weights, optimizer.init(weights)

    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        (weights, moments), (inputs, targets) = state, batch
        value, gradients = jax.value_and_grad(lambda w: loss(model.apply(w, inputs), targets))(
            weights
        )
        updates, moments = optimizer.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), value

    return Workload(initial_state, batch, step)


def language_modelling(model: Any, sequences: int, length: int) -> Workload:
    def batch(key: jax.Array) -> Any:
        tokens = sentences(key, (sequences, length + 1), model.vocabulary)
        return tokens[:, :-1], tokens[:, 1:]

    return training(model, batch, cross_entropy)


def regression(model: nn.Module, shape: tuple[int, int, int]) -> Workload:
    def batch(key: jax.Array) -> Any:
        x = jax.random.normal(key, shape).astype(jnp.bfloat16)
        return x, x + jnp.sin(x)

    return training(model, batch, lambda y, target: jnp.square(y - target.astype("float32")).mean())


def decoding(model: llama.Decoder, sequences: int) -> Workload:
    """One token for each sequence, with weights in bfloat16. The loss is that of the next token."""

    def batch(key: jax.Array) -> jax.Array:
        return sentences(key, (sequences, 2), model.vocabulary)

    def initial_state(key: jax.Array) -> Any:
        variables = model.init(key, batch(key)[:, :1])
        return jax.tree.map(lambda x: x.astype(jnp.bfloat16), variables), jnp.zeros((), jnp.int32)

    def step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        variables, place = state
        logits, cache = model.apply(variables, tokens[:, :1], place, mutable=["cache"])
        state = variables | cache, (place + 1) % model.block.cache_length
        return state, cross_entropy(logits, tokens[:, 1:])

    return Workload(initial_state, batch, step)


FULL_SIZE = {
    "gpt2": language_modelling(gpt2.Gpt2(), 16, 1024),
    "llama block": regression(llama.Block(), (4, 2048, 4096)),
    "experts": language_modelling(experts.MixtureOfExperts(), 8, 1024),
    "decode": decoding(llama.Decoder(llama.Block(cache_length=1024)), 16),
}
# For a CPU.
SMALL = {
    "gpt2": language_modelling(gpt2.Gpt2(257, 32, width=64, heads=2, layers=1), 4, 32),
    "llama block": regression(llama.Block(4, 2, hidden=128), (2, 32, 64)),
    "experts": language_modelling(experts.MixtureOfExperts(256, 64, 2, 1, 4, 2, 64), 4, 32),
    "decode": decoding(llama.Decoder(llama.Block(4, 2, 128, 32), 256, width=64, layers=1), 4),
}
