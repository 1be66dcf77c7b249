"""The Pallas GEMM with an epilogue: its results, and what it plans and refuses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem._epilogue import extraction
from jax_gpumem._ops.dense.pallas import evaluate as _evaluate
from tests.helpers import BF16, F16, F32, assert_same, integers, on_cpu, spec

pytestmark = [pytest.mark.timeout(180, method="thread"), pytest.mark.slow]

fused_matmul = functools.partial(gm.fused_matmul, implementation="pallas")
on_hopper = pytest.mark.parametrize(
    "anywhere", ["sm_90a", pytest.param("card", marks=pytest.mark.gpu)], indirect=True
)


def unfused(a, b, epilogue, *operands, dtype=BF16):
    results = epilogue(jnp.matmul(a, b, preferred_element_type=F32), *operands)
    return jax.tree.map(lambda x: x.astype(dtype), results)


def check(a, b, epilogue, *operands, dtype=BF16, config=None):
    def fused(a, b, *operands):
        return fused_matmul(a, b, epilogue, *operands, preferred_element_type=dtype, config=config)

    expected = on_cpu(lambda a, b, *xs: unfused(a, b, epilogue, *xs, dtype=dtype), a, b, *operands)
    assert_same(jax.jit(fused)(a, b, *operands), expected)


def explain(epilogue, *operands, arch="sm_90a", config=None):
    def fused(a, *operands):
        return fused_matmul(a, a, epilogue, *operands, config=config)

    with gm.options(arch=arch):
        (entry,) = gm.explain(fused, spec(4096, 4096), *operands)
    return entry


def test_each_kind_of_operand_with_ragged_edges_several_tiles_and_a_tuple(anywhere):
    def epilogue(x, scalar, row, column, matrix, mask):
        return x * scalar + row, jnp.where(mask, x, matrix) - column, x

    m, n = 140, 136
    operands = (
        np.float32(0.5),
        integers(n, BF16, seed=2, bound=50),
        integers((m, 1), np.int16, seed=3, bound=50),
        integers((m, n), F32, seed=4, bound=50),
        integers((m, n), seed=5) > 0,
    )
    config = gm.GemmConfig(tile_n=128, cluster_m=1, stages=2)
    check(integers((m, 40)), integers((40, n), seed=1), epilogue, *operands, config=config)


def test_operands_with_and_without_each_batch_axis(anywhere):
    shapes = [(2, 1, 1, 1), (2, 1, 40), (2, 2, 9, 1), (9, 40), (2, 1, 9, 40)]
    dtypes = [np.int32, F16, F32, BF16, np.uint8]
    operands = [
        integers(shape, dtype, seed, bound=50)
        for seed, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))
    ]
    a, b = integers((2, 2, 9, 16), seed=8), integers((2, 2, 16, 40), seed=9)
    check(a, b, lambda x, *others: sum(others, x), *operands, dtype=F32)


@on_hopper
def test_a_consumer_with_two_rows_of_chunks(anywhere):
    config = gm.GemmConfig(tile_m=256, tile_n=128, cluster_m=1, stages=2)
    residual = integers((200, 64), seed=2, bound=50)
    check(integers((200, 16)), integers((16, 64), seed=1), jnp.add, residual, config=config)


@on_hopper
def test_the_gate(anywhere):
    x, w_gate, w_up = integers((20, 32)), integers((32, 72), seed=1), integers((32, 72), seed=2)
    gate, up = (x.astype(F32) @ w.astype(F32) for w in (w_gate, w_up))
    actual = gm.gated_matmul(x, w_gate, w_up, preferred_element_type=F32, implementation="pallas")
    np.testing.assert_allclose(actual, on_cpu(jax.nn.silu, gate) * up, rtol=1e-6, atol=1e-30)


@on_hopper
def test_a_gradient(anywhere):
    def gradients(matmul):
        def loss(a, b, bias):
            y = matmul(a, b, lambda x, bias: jax.nn.relu(x + bias) ** 2, bias)
            return y.astype(F32).sum()

        return jax.grad(loss, argnums=(0, 1, 2))

    args = integers((12, 16), bound=1), integers((16, 24), seed=1, bound=1), integers(24, F32, 2)
    assert_same(jax.jit(gradients(fused_matmul))(*args), on_cpu(gradients(unfused), *args))


def test_it_takes_every_activation_and_its_derivative():
    names = """celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log1mexp mish
        relu relu6 selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus
        tanh"""
    activations = [getattr(jax.nn, name) for name in names.split()]
    for f in (*activations, lambda x: jax.nn.gelu(x, approximate=False)):
        jaxpr = jax.make_jaxpr(lambda x, f=f: jax.jvp(f, (x,), (x,)))(spec(8, 8, dtype=F32))
        expression = extraction.extract(jaxpr, products=1).expression
        _evaluate.check(expression)
        assert expression.operations > 0


def test_stages_and_then_the_tile_give_way_to_whole_matrices():
    def plan(count, **keywords):
        matrices = [spec(4096, 4096, dtype=F32)] * count
        return explain(lambda x, *others: sum(others, x), *matrices, **keywords).config

    assert plan(1, config=gm.GemmConfig(stages=4)) == gm.GemmConfig(stages=3)
    assert (plan(8).tile_m, plan(4, arch="sm_100a").tile_n) == (64, 256)
    with pytest.raises(gm.UnsupportedError, match="need 262144 bytes of shared memory"):
        plan(8, config=gm.GemmConfig())


def test_a_refusal_names_the_operation():
    with pytest.raises(gm.UnsupportedError, match="Mosaic GPU has no lgamma of float32"):
        explain(jax.lax.lgamma)
