"""Epilogues in each CUDA kernel that an H100 can run, on the card or simulated."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from tests.accelerate.checks import assert_close
from tests.fused import reference
from tests.gemm.test_values import config, for_its_own_card, mma_sync
from tests.helpers import BF16, F16, F32, assert_same, integers, on_cpu
from tests.simulator.in_jax import only_without_a_gpu


def every_kind(acc, scalar, row, column, matrix, mask):
    """Exact on small integers, and different if any operand is misplaced."""
    biased = acc * scalar + row
    return jnp.where(mask, jax.nn.relu(biased) - column, matrix), biased + 2 * matrix


def check(place, sizes, config, dtype=BF16, batch=()):
    m, n, k = sizes
    arguments = (
        *(integers((*batch, m, k), dtype, 1), integers((k, n), dtype, 2), np.float32(0.5)),
        *(integers((*batch, 1, n), dtype, 3), integers((m, 1), np.int8, 4)),
        *(integers((*batch, m, n), dtype, 5, 50), integers((m, n), F32, 6) > 0),
    )

    def run(fused_matmul, a, b, *operands):
        return fused_matmul(a, b, every_kind, *operands)

    ours = functools.partial(run, functools.partial(gm.fused_matmul, config=config))
    with for_its_own_card(place, config):
        found = jax.jit(ours)(*arguments)
    assert_same(found, on_cpu(functools.partial(run, reference.fused_matmul), *arguments))


CASES = {
    "persistent, three tiles": ((264, 200, 40), config(128, 224, 1)),
    "two slabs, odd rows": ((136, 67, 72), config(256, 64), F16),
    "ping-pong, batched": ((72, 136, 72), config(128, 128, ping_pong=True), BF16, (2,)),
    "float32, in a cluster": ((72, 100, 40), config(64, 96, 2), F32),
    "split, swapped": ((13, 132, 200), config(16, 64, cluster_k=2), BF16, (2,)),
    "workspace": ((9, 70, 264), config(16, 64, split_k=3), F16, (2,)),
    "mma.sync": ((40, 134, 72), mma_sync(64, 128)),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_kind_of_operand(place, case):
    check(place, *case)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("config", "transposed", "launches"),
    [
        (config(64, 256, 2), False, 1),
        (config(64, 128, cluster_n=2, ping_pong=True), True, 1),
        (config(16, 64, cluster_k=2), False, 2),
        (config(16, 128, split_k=2), False, 2),
        (config(32, 128, cluster_k=2), False, 1),
        (config(16, 256, 2), True, 1),
        (config(64, 128, cluster_k=2), False, 1),
    ],
    ids=str,
)
def test_the_gate(place, config, transposed, launches):
    x = integers((72, 72), seed=1)
    weights = [integers((136, 72) if transposed else (72, 136), seed=i) for i in (2, 3)]

    def run(gated_matmul, x, *weights):
        return gated_matmul(x, *(w.T if transposed else w for w in weights), activation=jax.nn.relu)

    ours = functools.partial(run, functools.partial(gm.gated_matmul, config=config))
    assert ("two launches" in gm.explain(ours, x, *weights)[0].reason) == (launches == 2)
    expected = on_cpu(functools.partial(run, reference.gated_matmul), x, *weights)
    assert_same(jax.jit(ours)(x, *weights), expected)


@pytest.mark.parametrize(
    ("rows", "columns"), [(3, 72), pytest.param(32, 134, marks=pytest.mark.slow)]
)
def test_a_gate_with_few_rows_takes_the_split_kernel(place, rows, columns):
    x = integers((rows, 200), seed=1)
    weights = [integers((200, columns), seed=i) for i in (2, 3)]
    ours = functools.partial(gm.gated_matmul, activation=jax.nn.relu)
    (entry,) = gm.explain(ours, x, *weights)
    assert entry.config.tile_m <= 32
    assert "two launches" not in entry.reason
    expected = functools.partial(reference.gated_matmul, activation=jax.nn.relu)
    assert_same(jax.jit(ours)(x, *weights), on_cpu(expected, x, *weights))


def wide_integers(acc):
    whole = acc.astype(jnp.int32)
    return whole * 2**24 + 997, (whole + 997).astype(jnp.uint16), acc > 0, acc + 997


@pytest.mark.parametrize(
    "epilogue", [wide_integers, lambda acc: (acc > 0, (acc * 9).astype(jnp.int8), acc + 997)]
)
def test_only_floating_results_are_cast(place, epilogue):
    a, b = integers((24, 16), seed=1), integers((16, 72), seed=2)
    found = jax.jit(lambda a, b: gm.fused_matmul(a, b, epilogue, config=config(64, 64)))(a, b)
    assert_same(found, on_cpu(lambda: reference.fused_matmul(a, b, epilogue)))
    assert found[-1].dtype == BF16


def test_the_gradient_of_a_root_after_relu_is_finite(place):
    a, b = integers((24, 16), seed=1), integers((16, 72), seed=2)

    def gradient(fused_matmul):
        return jax.grad(lambda a: jnp.sqrt(fused_matmul(a, b, jax.nn.relu)).sum())

    found = jax.jit(gradient(functools.partial(gm.fused_matmul, config=config(64, 64))))(a)
    assert_close(found, on_cpu(gradient(reference.fused_matmul), a), 2e-2)


def test_a_gelu_layer_and_its_gradients(place):
    x, w, bias, weights = (
        np.random.default_rng(0).normal(size=shape).astype(BF16)
        for shape in ((40, 24), (24, 72), (72,), (40, 72))
    )

    def loss(fused_matmul, *arguments):
        x, w, bias = arguments
        out = fused_matmul(x, w, lambda acc: jax.nn.gelu(acc + bias))
        return (out.astype(F32) * weights).sum(), out

    ours = functools.partial(gm.fused_matmul, config=config(64, 64))
    found, expected = (
        jax.grad(functools.partial(loss, f), (0, 1, 2), has_aux=True)
        for f in (ours, reference.fused_matmul)
    )
    gradients, out = jax.jit(found)(x, w, bias)
    exact_gradients, exact = on_cpu(expected, *(v.astype(F32) for v in (x, w, bias)))
    np.testing.assert_allclose(out.astype(F32), exact, rtol=2**-8, atol=1e-5)
    for gradient, exact in zip(gradients, exact_gradients, strict=True):
        # Each of some fifty terms of size 1 has been rounded twice.
        np.testing.assert_allclose(gradient.astype(F32), exact, rtol=2**-8, atol=0.06)


@only_without_a_gpu
@pytest.mark.parametrize("place", ["simulated"], indirect=True)
def test_the_simulator_finds_a_matrix_that_is_not_waited_for(place, edit_header):
    edit_header("fused_store.cuh", "parities_ ^= 1U << slot;", "")
    with pytest.raises((jax.errors.JaxRuntimeError, AssertionError)):
        check(place, *CASES["float32, in a cluster"])
