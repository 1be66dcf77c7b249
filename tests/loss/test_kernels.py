"""The loss on our kernels: its options, its choice, and what XLA makes of it for a card."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem._cuda import compiler
from jax_gpumem._cuda.nvrtc import Compiled
from jax_gpumem._ops.loss import exponentials
from tests.helpers import (
    BF16,
    F16,
    F32,
    absent_card,
    fills_the_card,
    needs_cuda_tools,
    spec,
)
from tests.loss.checks import assert_close, check, inputs, normal, tied

_SMOOTHED = {"label_smoothing": 0.2, "z_loss": 0.01, "scale": 0.7, "chunk_size": 16}
_CAPPED = {"soft_cap": 2.0, "scale": -1.5}


# The simulator runs label smoothing in the test of a shared vocabulary.
@pytest.mark.parametrize(
    ("loss", "keywords"),
    [
        pytest.param(tied, _CAPPED, id="capped"),
        pytest.param(tied, _SMOOTHED, id="smoothed", marks=pytest.mark.gpu),
        pytest.param(
            gm.linear_cross_entropy, _SMOOTHED | _CAPPED, id="both", marks=pytest.mark.gpu
        ),
    ],
)
def test_the_options_with_a_reduction(cuda, loss, keywords):
    x, w, labels = inputs((2, 19), 24, 141, BF16, spread=2)
    labels[0, :3] = -100
    arrays = {"bias": normal(141), "weights": np.abs(normal(19))}
    keywords = keywords | {"reduction": "mean", "return_argmax": True}
    check(x, w, labels, arrays, loss=loss, implementation=cuda, **keywords)


@pytest.mark.slow
def test_a_head_of_few_columns_is_transposed_to_pick_the_labels(cuda):
    x, w, labels = inputs((2, 19), 24, 128, BF16, spread=2)
    check(x, w, labels, implementation=cuda, reduction="mean")


def explained(rows=16384, width=768, dtype=BF16, arch="sm_90a", differentiate=jax.grad, **keywords):
    loss = functools.partial(gm.linear_cross_entropy, reduction="mean", **keywords)
    types = spec(rows, width, dtype=dtype), spec(width, 50257, dtype=dtype), spec(rows, dtype="i")
    with gm.options(arch=arch):
        (entry,) = gm.explain(differentiate(loss), *types)
    return f"{entry.implementation}: {entry.reason}"


@needs_cuda_tools
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "cuda: .* no pass over the logits; in 2 chunks of 8192 rows"),
        ({"width": 2048}, "cuda: .* in 4 chunks of 4096 rows"),
        ({"rows": 8192}, "cuda: .* in 2 chunks of 4096 rows"),
        ({"rows": 65536, "width": 64}, "cuda: .* in 7 chunks of 9472 rows"),
        ({"rows": 4100}, "cuda: .* in 2 chunks of 2176 rows"),
        ({"dtype": F16, "differentiate": lambda f: f}, "cuda: .* it stores no logits"),
        ({"dtype": F32}, "xla: .* float32, not bfloat16; in 13 chunks of 1280 rows"),
        ({"dtype": F16, "implementation": "cuda"}, "cuda: .* whose logits are stored"),
        ({"rows": 64}, "xla: .* so few logits$"),
        ({"rows": 1024, "width": 4096}, "xla: .* so few rows"),
        ({"arch": "sm_80", "chunk_size": 8192}, "xla: .* need Hopper .*; in 2 chunks of 8192"),
    ],
)
def test_the_choice(changes, expected):
    assert re.match(expected, explained(**changes))


@needs_cuda_tools
@pytest.mark.slow
def test_a_card_holds_one_chunk_and_one_gradient_and_copies_neither(monkeypatch):
    """XLA's own program takes 6 bytes for each logit. Its plan does not depend on the cubins."""
    monkeypatch.setattr(compiler, "compile_cached", lambda x, *_: Compiled(b"cubin", "", "", x, {}))
    on_card = jax.NamedSharding(jax.sharding.Mesh([absent_card(9)], "x"), jax.P())
    types = spec(16384, 768), spec(50304, 768), spec(16384, dtype="i")

    def mean(x, table, labels):
        return gm.linear_cross_entropy(x, table.T, labels, reduction="mean", implementation="cuda")

    with gm.options(arch="sm_90a"):
        program = (
            jax.jit(jax.value_and_grad(mean, (0, 1)), in_shardings=on_card).lower(*types).compile()
        )
    assert not re.search(r"50304\S* (copy|transpose)\(", program.as_text())
    chunk, gradient = 8192 * 50304 * 2, 50304 * 768 * 4
    assert program.memory_analysis().temp_size_in_bytes < 1.1 * (chunk + gradient)


@pytest.mark.gpu
@fills_the_card
def test_a_chunk_of_more_than_two_billion_logits():
    """Every row is alike, so an offset that wrapped would leave the last rows' gradients wrong."""
    x, w, _ = inputs((1,), 64, 131072, BF16)
    rows = 16384 + 128

    def losses_and_gradient(rows, implementation):
        keywords = {"chunk_size": rows, "implementation": implementation}
        loss = functools.partial(gm.linear_cross_entropy, **keywords)
        labels = jnp.full(rows, 131071)
        found, pull_back = jax.vjp(lambda x: loss(x, w, labels), jnp.tile(x, (rows, 1)))
        return found, *pull_back(jnp.ones(rows))

    run = jax.jit(losses_and_gradient, static_argnums=(0, 1))
    expected = [np.repeat(x, rows, 0) for x in run(1, "xla")]
    assert_close(list(run(rows, "cuda")), expected, 2**-7)


@pytest.mark.slow
def test_an_ignored_label_in_a_masked_column_repeats_no_product(cuda, monkeypatch):
    def without_repeating(condition, work, picked, powers):
        return powers._replace(sums=jnp.where(condition, jnp.nan, powers.sums))

    monkeypatch.setattr(exponentials, "_again_if", without_repeating)
    x, w, labels = inputs((9,), 24, 40, BF16)
    labels[:] = np.maximum(labels, 1)
    labels[3] = -100
    bias = np.where(np.arange(40) == 0, np.float32(-1e9), 0)
    check(x, w, labels, {"bias": bias}, implementation=cuda, reduction="mean")
