"""Training and decoding steps, on made-up data that can be learnt.

Weights are trained in float32 by AdamW, and the arithmetic is in bfloat16.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from . import experts, gpt2, llama, low_precision

PEAK_RATE, WARM_UP_STEPS, WEIGHT_DECAY = 3e-4, 50, 1e-4
OPTIMIZER = optax.adamw(
    optax.linear_schedule(0, PEAK_RATE, WARM_UP_STEPS), weight_decay=WEIGHT_DECAY
)


class Workload(NamedTuple):
    initial_state: Callable[[jax.Array], Any]
    batch: Callable[[jax.Array], Any]
    """Both take a random key."""
    step: Callable[[Any, Any], tuple[Any, jax.Array]]
    """From a state and a batch, to the next state and the loss."""
    model: Any = None
    """`tuned` and `pytorch` make their versions from it. If it is None, they have none."""


def sentences(key: jax.Array, shape: tuple[int, int], vocabulary: int) -> jax.Array:
    """Tokens by Zipf's law, of which every other one follows from the one before."""
    tokens = (vocabulary ** jax.random.uniform(key, shape)).astype(jnp.int32) - 1
    successors = (3 * jnp.roll(tokens, 1, axis=1) + 1) % vocabulary
    return jnp.where(jnp.arange(shape[1]) % 2, successors, tokens)


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), targets).mean()


def squared_error(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.square(outputs - targets.astype("float32")).mean()


def training(
    model: nn.Module, batch: Callable[[jax.Array], Any], loss: Callable[..., jax.Array]
) -> Workload:
    """A batch is the model's input and its target."""

    def initial_state(key: jax.Array) -> Any:
        weights = model.init(key, batch(key)[0])
        return weights, OPTIMIZER.init(weights)

    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        (weights, moments), (inputs, targets) = state, batch
        value, gradients = jax.value_and_grad(lambda w: loss(model.apply(w, inputs), targets))(
            weights
        )
        updates, moments = OPTIMIZER.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), value

    return Workload(initial_state, batch, step, model)


def language_modelling(model: Any, sequences: int, length: int) -> Workload:
    def batch(key: jax.Array) -> Any:
        tokens = sentences(key, (sequences, length + 1), model.vocabulary)
        return tokens[:, :-1], tokens[:, 1:]

    return training(model, batch, cross_entropy)


def regression(model: nn.Module, shape: tuple[int, int, int]) -> Workload:
    def batch(key: jax.Array) -> Any:
        x = jax.random.normal(key, shape).astype(jnp.bfloat16)
        return x, x + jnp.sin(x)

    return training(model, batch, squared_error)


def fp8_regression(model: Any, shape: tuple[int, int, int]) -> Workload:
    batch = regression(model, shape).batch

    def initial_state(key: jax.Array) -> Any:
        variables = model.init(key, batch(key)[0])
        return variables, OPTIMIZER.init(variables["params"])

    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        (variables, moments), (inputs, targets) = state, batch
        value, gradients = jax.value_and_grad(
            lambda v: squared_error(model.apply(v, inputs), targets)
        )(variables)
        updates, moments = OPTIMIZER.update(gradients["params"], moments, variables["params"])
        weights = optax.apply_updates(variables["params"], updates)
        # flax returns the next scales and amax histories in the place of their gradients.
        return (gradients | {"params": weights}, moments), value

    return Workload(initial_state, batch, step)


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

    return Workload(initial_state, batch, step, model)


def int8_decoding(model: llama.Decoder, sequences: int) -> Workload:
    in_bfloat16 = decoding(model, sequences)

    def initial_state(key: jax.Array) -> Any:
        variables, place = in_bfloat16.initial_state(key)
        return low_precision.quantized(variables), place

    def step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        with nn.intercept_methods(low_precision.int8_dense):
            return in_bfloat16.step(state, tokens)

    return Workload(initial_state, in_bfloat16.batch, step)


FULL_SIZE = {
    "gpt2": language_modelling(gpt2.Gpt2(), 16, 1024),
    "llama block": regression(llama.Block(), (4, 2048, 4096)),
    "experts": language_modelling(experts.MixtureOfExperts(), 8, 1024),
    "decode": decoding(llama.Decoder(llama.Block(cache_length=1024)), 16),
    "fp8 mlp": fp8_regression(low_precision.Fp8Mlp(nn.Fp8DotGeneralOp), (4, 2048, 4096)),
    "fp8 direct mlp": fp8_regression(
        low_precision.Fp8Mlp(nn.Fp8DirectDotGeneralOp), (4, 2048, 4096)
    ),
    # The cache is short, so that the products decide the time.
    "int8 decode": int8_decoding(llama.Decoder(llama.Block(cache_length=32)), 16),
}
# For a CPU.
SMALL = {
    "gpt2": language_modelling(gpt2.Gpt2(257, 32, width=64, heads=2, layers=1), 4, 32),
    "llama block": regression(llama.Block(4, 2, hidden=128), (2, 32, 64)),
    "experts": language_modelling(experts.MixtureOfExperts(256, 64, 2, 1, 4, 2, 64), 4, 32),
    "decode": decoding(llama.Decoder(llama.Block(4, 2, 128, 32), 256, width=64, layers=1), 4),
    "fp8 mlp": fp8_regression(low_precision.Fp8Mlp(nn.Fp8DotGeneralOp, 128, 1), (2, 32, 64)),
    "fp8 direct mlp": fp8_regression(
        low_precision.Fp8Mlp(nn.Fp8DirectDotGeneralOp, 128, 1), (2, 32, 64)
    ),
    "int8 decode": int8_decoding(llama.Decoder(llama.Block(4, 2, 128, 32), 256, 64, 1), 4),
}
