"""Training and decoding steps, on made-up data that can be learnt.

Weights are trained in float32 by AdamW, and the arithmetic is in bfloat16.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from . import experts, gpt2, llama, lora, low_precision, resnet, vit

PEAK_RATE, WARM_UP_STEPS, WEIGHT_DECAY = 3e-4, 50, 1e-4
OPTIMIZER = optax.adamw(
    optax.linear_schedule(0, PEAK_RATE, WARM_UP_STEPS), weight_decay=WEIGHT_DECAY
)
_TINTS = 8


class Workload(NamedTuple):
    initial_state: Callable[[jax.Array], Any]
    batch: Callable[[jax.Array], Any]
    """Both take a random key."""
    step: Callable[[Any, Any], tuple[Any, jax.Array]]
    """From a state and a batch, to the next state and the loss."""
    model: Any = None
    """`tuned` and `pytorch` make their versions from it. If it is None, they have none."""
    needs_accelerating: bool = False
    """Whether XLA alone would need more memory for the step than a card has."""
    has_torch_twin: bool = True

    def argument_types(self) -> list[Any]:
        """Those of the step's state and batch."""
        key = jax.eval_shape(jax.random.key, 0)
        return [jax.eval_shape(x, key) for x in (self.initial_state, self.batch)]


def sentences(key: jax.Array, shape: tuple[int, int], vocabulary: int) -> jax.Array:
    """Tokens by Zipf's law, of which every other one follows from the one before."""
    tokens = (vocabulary ** jax.random.uniform(key, shape)).astype(jnp.int32) - 1
    successors = (3 * jnp.roll(tokens, 1, axis=1) + 1) % vocabulary
    return jnp.where(jnp.arange(shape[1]) % 2, successors, tokens)


def pictures(key: jax.Array, count: int, size: int, classes: int) -> tuple[jax.Array, jax.Array]:
    """Noise and its labels. A tint tells only part of the label, so no loss comes near zero."""
    noise_key, label_key = jax.random.split(key)
    labels = jax.random.randint(label_key, (count,), 0, classes)
    tints = jnp.sin((labels % _TINTS)[:, None] * jnp.arange(1, 4))
    images = jax.random.normal(noise_key, (count, size, size, 3)) + tints[:, None, None]
    return images.astype(jnp.bfloat16), labels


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


def training_one_collection(
    model: nn.Module, collection: str, batch: Callable[[jax.Array], Any], loss: Callable[..., Any]
) -> Workload:
    """The other collections are frozen, except for the running means of batch norms."""

    def initial_state(key: jax.Array) -> Any:
        variables = model.init(key, batch(key)[0])
        return variables, OPTIMIZER.init(variables[collection])

    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        (variables, moments), (inputs, targets) = state, batch

        def loss_and_means(weights: Any) -> Any:
            outputs, means = model.apply(
                variables | {collection: weights}, inputs, mutable=["batch_stats"]
            )
            return loss(outputs, targets), means

        weights = variables[collection]
        (value, means), gradients = jax.value_and_grad(loss_and_means, has_aux=True)(weights)
        updates, moments = OPTIMIZER.update(gradients, moments, weights)
        variables = variables | means | {collection: optax.apply_updates(weights, updates)}
        return (variables, moments), value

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

    return training(model, batch, squared_error)


def classification(model: Any, count: int, size: int) -> Workload:
    return training(model, lambda key: pictures(key, count, size, model.classes), cross_entropy)


def classification_with_batch_norm(model: Any, count: int, size: int) -> Workload:
    batch = classification(model, count, size).batch
    return training_one_collection(model, "params", batch, cross_entropy)


def adaptation(model: lora.AdaptedBlocks, shape: tuple[int, int, int]) -> Workload:
    """Only the adapters are trained, so the other weights are kept in bfloat16."""
    batch = regression(model, shape).batch
    workload = training_one_collection(model, lora.ADAPTERS, batch, squared_error)

    def initial_state(key: jax.Array) -> Any:
        variables, moments = workload.initial_state(key)
        frozen = jax.tree.map(lambda x: x.astype(jnp.bfloat16), variables["params"])
        return variables | {"params": frozen}, moments

    return workload._replace(initial_state=initial_state)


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
        if model.prompt_length:
            noise = jax.tree.map(lambda x: jax.random.normal(key, x.shape), variables["cache"])
            variables = {**variables, "cache": noise}
        place = jnp.int32(model.prompt_length)
        return jax.tree.map(lambda x: x.astype(jnp.bfloat16), variables), place

    def step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        variables, place = state
        logits, cache = model.apply(variables, tokens[:, :1], place, mutable=["cache"])
        place = jnp.maximum((place + 1) % model.block.cache_length, model.prompt_length)
        state = variables | cache, place
        return state, cross_entropy(logits, tokens[:, 1:])

    return Workload(initial_state, batch, step, model)


def quantized_decoding(in_bfloat16: Workload, dtype: Any, group: int | None = None) -> Workload:
    def initial_state(key: jax.Array) -> Any:
        variables, place = in_bfloat16.initial_state(key)
        return low_precision.quantized(variables, dtype, group), place

    def step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        with nn.intercept_methods(low_precision.quantized_dense):
            return in_bfloat16.step(state, tokens)

    return in_bfloat16._replace(initial_state=initial_state, step=step, has_torch_twin=False)


def _twelve_layers(cache_length: int) -> llama.Decoder:
    """Its cache is between half full and full."""
    block = llama.Block(cache_length=cache_length)
    return llama.Decoder(block, layers=12, prompt_length=cache_length // 2)


def _stacked(model: llama.Decoder, sequences: int) -> Workload:
    stacked = llama.StackedDecoder(model.block.copy(), model.vocabulary, model.width, model.layers)
    return decoding(stacked, sequences)._replace(model=None)


_EIGHT_LAYERS = llama.Decoder(llama.Block(cache_length=1024))
_SMALL_DECODER = llama.Decoder(llama.Block(4, 2, 128, 32), 256, width=64, layers=1)
FULL_SIZE = {
    "gpt2": language_modelling(gpt2.Gpt2(), 16, 1024),
    "llama block": regression(llama.Block(), (4, 2048, 4096)),
    "experts": language_modelling(experts.MixtureOfExperts(), 8, 1024),
    "vit": classification(vit.Vit(), 128, 224),
    "llama 1b": language_modelling(llama.ScannedDecoder(), 4, 4096),
    # These are the sizes of OLMoE's layers. XLA would copy every row for each expert.
    "64 experts": language_modelling(
        experts.MixtureOfExperts(50304, 2048, 16, layers=2, experts=64, chosen=8, hidden=1024),
        4,
        4096,
    )._replace(needs_accelerating=True),
    "resnet": classification_with_batch_norm(resnet.ResNet(), 128, 224),
    "lora": adaptation(lora.AdaptedBlocks(llama.Block()), (4, 2048, 4096)),
    "decode": decoding(_EIGHT_LAYERS, 16),
    "fp8 mlp": fp8_regression(low_precision.Fp8Mlp(nn.Fp8DotGeneralOp), (4, 2048, 4096)),
    "fp8 direct mlp": fp8_regression(
        low_precision.Fp8Mlp(nn.Fp8DirectDotGeneralOp), (4, 2048, 4096)
    ),
    # The cache is short, so that the products decide the time.
    "int8 decode": quantized_decoding(
        decoding(llama.Decoder(llama.Block(cache_length=32)), 16), jnp.int8
    )._replace(model=None),
    "long decode": decoding(_twelve_layers(4096), 1),
    "long batched decode": decoding(_twelve_layers(4096), 32),
    "int4 decode": quantized_decoding(decoding(_twelve_layers(2048), 8), jnp.int4, group=128),
    "stacked decode": _stacked(_EIGHT_LAYERS, 16),
    "stacked int8 decode": quantized_decoding(_stacked(_EIGHT_LAYERS, 16), jnp.int8),
}
# For a CPU.
SMALL = {
    "gpt2": language_modelling(gpt2.Gpt2(257, 32, width=64, heads=2, layers=1), 4, 32),
    "llama block": regression(llama.Block(4, 2, hidden=128), (2, 32, 64)),
    "experts": language_modelling(experts.MixtureOfExperts(256, 64, 2, 1, 4, 2, 64), 4, 32),
    "vit": classification(vit.Vit(100, patch=4, width=64, heads=2, layers=1), 8, 16),
    "llama 1b": language_modelling(llama.ScannedDecoder(llama.Block(4, 2, 128), 256, 64, 2), 4, 32),
    "64 experts": language_modelling(experts.MixtureOfExperts(256, 64, 2, 1, 64, 8, 16), 2, 32),
    "resnet": classification_with_batch_norm(resnet.ResNet(100, 8, stages=(1, 1)), 8, 16),
    "lora": adaptation(lora.AdaptedBlocks(llama.Block(4, 2, 128), layers=1, rank=8), (2, 32, 64)),
    "decode": decoding(_SMALL_DECODER, 4),
    "fp8 mlp": fp8_regression(low_precision.Fp8Mlp(nn.Fp8DotGeneralOp, 128, 1), (2, 32, 64)),
    "fp8 direct mlp": fp8_regression(
        low_precision.Fp8Mlp(nn.Fp8DirectDotGeneralOp, 128, 1), (2, 32, 64)
    ),
    "int8 decode": quantized_decoding(decoding(_SMALL_DECODER, 4), jnp.int8)._replace(model=None),
    "long decode": decoding(_SMALL_DECODER.copy(prompt_length=16), 1),
    "long batched decode": decoding(_SMALL_DECODER.copy(prompt_length=16), 4),
    "int4 decode": quantized_decoding(decoding(_SMALL_DECODER, 4), jnp.int4, group=32),
    "stacked decode": _stacked(_SMALL_DECODER, 4),
    "stacked int8 decode": quantized_decoding(_stacked(_SMALL_DECODER, 4), jnp.int8),
}
