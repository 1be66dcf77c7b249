"""Models with their published weights give the same logits through our attention."""

import functools
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import errors, hf_hub_download
from safetensors import numpy as safetensors

import jax_gpumem as gm
from examples.models import gpt2
from tests.accelerate.checks import assert_close, ours_in
from tests.helpers import BF16, F32

pytestmark = pytest.mark.slow


def download(model, name):
    try:
        return pathlib.Path(hf_hub_download(model, name))
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        pytest.skip(f"the model hub does not supply {model}: {error}")


def gpt2_variables():
    tensors = safetensors.load_file(download("openai-community/gpt2", "model.safetensors"))
    return gpt2.from_published(gpt2.Gpt2(), tensors)


def test_gpt2(in_float32):
    model, variables = gpt2.Gpt2(dtype=jnp.float32), gpt2_variables()
    # "1, 2, 3, 4, 5,", which goes on with " 6".
    tokens, six = np.array([[16, 11, 362, 11, 513, 11, 604, 11, 642, 11]]), 718

    traced = jax.jit(gm.accelerate(model.apply)).trace(variables, tokens)
    found = ours_in(traced.jaxpr)
    assert found["fused"] >= 4 * model.layers
    assert found["attention"] == model.layers
    logits = traced.lower().compile()(variables, tokens)
    assert_close(logits, jax.jit(model.apply)(variables, tokens), 1e-5)
    assert jax.nn.softmax(logits[0, -1])[six] > 0.5


def llama(config, dtype, weights, tokens):
    """It has repeated heads, and an additive mask that is built outside the layers."""
    (count,), heads = tokens.shape, config["num_attention_heads"]
    size, group = config["hidden_size"] // heads, heads // config["num_key_value_heads"]
    angles = jnp.arange(count)[:, None] * config["rope_theta"] ** (-jnp.arange(0, size, 2) / size)
    bias = jnp.triu(jnp.full((count, count), jnp.finfo(dtype).min, dtype), 1)

    def norm(x, scale):
        squares = jnp.square(x.astype(F32)).mean(-1, keepdims=True)
        return (x * jax.lax.rsqrt(squares + config["rms_norm_eps"]) * scale).astype(dtype)

    def rotated(x):
        (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1, dtype)

    def layer(x, w):
        y = norm(x, w["input_layernorm"])
        q, k, v = (y @ w[f"self_attn.{name}_proj"].T for name in "qkv")
        q, k, v = (z.reshape(count, -1, size).swapaxes(0, 1) for z in (q, k, v))
        scores = rotated(q) @ rotated(k).repeat(group, 0).mT / size**0.5 + bias
        attended = jax.nn.softmax(scores.astype(F32)).astype(dtype) @ v.repeat(group, 0)
        x += attended.swapaxes(0, 1).reshape(x.shape) @ w["self_attn.o_proj"].T
        y = norm(x, w["post_attention_layernorm"])
        hidden = jax.nn.silu(y @ w["mlp.gate_proj"].T) * (y @ w["mlp.up_proj"].T)
        return x + hidden @ w["mlp.down_proj"].T, None

    x, _ = jax.lax.scan(layer, weights["words"][tokens].astype(dtype), weights["layers"])
    return jnp.matmul(norm(x, weights["norm"]), weights["words"].T, preferred_element_type=F32)


def smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config = json.loads(download(name, "config.json").read_text())
    tensors = safetensors.load_file(download(name, "model.safetensors"))
    first, numbers = "model.layers.0.", range(config["num_hidden_layers"])
    kinds = [x.removeprefix(first).removesuffix(".weight") for x in tensors if x.startswith(first)]
    layers = {
        x: np.stack([tensors[f"model.layers.{i}.{x}.weight"] for i in numbers]) for x in kinds
    }
    words, norm = (tensors[f"model.{x}.weight"] for x in ("embed_tokens", "norm"))
    return config, jax.device_put({"layers": layers, "words": words, "norm": norm})


def test_a_llama_in_bfloat16_is_as_close_to_float32_as_the_plain_program():
    config, weights = smollm2()
    # "1,2,3,4,5,", which goes on with "6".
    tokens, six = np.array([33, 28, 34, 28, 35, 28, 36, 28, 37, 28]), 38
    plain, exact = (jax.jit(functools.partial(llama, config, x)) for x in (BF16, F32))

    traced = gm.accelerate(plain).trace(weights, tokens)
    assert ours_in(traced.jaxpr)["attention"] == 1
    logits, expected = traced.lower().compile()(weights, tokens), exact(weights, tokens)
    ours, theirs = (np.abs(x - expected).mean() for x in (logits, plain(weights, tokens)))
    assert ours <= 1.5 * theirs < 0.05 * np.abs(expected).mean()
    assert np.argmax(logits[-1]) == six


def gpt2_in_any_dtype():
    return lambda dtype, w, tokens: gpt2.Gpt2(dtype=dtype).apply(w, tokens[None])[
        0
    ], gpt2_variables()


def smollm2_in_any_dtype():
    config, weights = smollm2()
    return functools.partial(llama, config), weights


@pytest.mark.gpu
@pytest.mark.parametrize("load", [gpt2_in_any_dtype, smollm2_in_any_dtype])
def test_the_kernels_are_as_close_to_float32_as_the_plain_program(load):
    model, weights = load()
    # Only attention across several blocks of keys can predict the repeats of random tokens.
    tokens = np.tile(np.random.default_rng(0).integers(1000, 20000, 200), 5)
    plain = jax.jit(functools.partial(model, BF16))
    with gm.options(implementation="cuda"):
        entries = gm.explain(gm.accelerate(plain), weights, tokens)
        logits = gm.accelerate(plain)(weights, tokens)
    assert {x.implementation for x in entries if x.op == "dot_product_attention"} == {"cuda"}
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(functools.partial(model, F32))(weights, tokens)

    ours, theirs = (abs(x - expected).mean() for x in (logits, plain(weights, tokens)))
    print(f"mean error: {ours:.4f} against {theirs:.4f}, of {abs(expected).mean():.2f}")
    assert ours <= 1.5 * theirs < 0.05 * abs(expected).mean()
    assert np.mean(logits[400:-1].argmax(-1) == tokens[401:]) > 0.5
