"""`gm.pallas` inside a user's own kernels."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import jax_gpumem as gm
from jax_gpumem import pallas as gmp
from tests.helpers import (
    BF16,
    F16,
    F32,
    ROOT,
    assert_same,
    exact_einsum,
    integers,
    launches_in,
    lower_for_hopper,
    needs_cuda_tools,
    on_cpu,
    spec,
)

pytestmark = [pytest.mark.timeout(180, method="thread"), pytest.mark.slow]

logsumexp = runpy.run_path(ROOT / "examples/pallas_logsumexp.py")["logsumexp_of_product"]
two_layers = runpy.run_path(ROOT / "examples/pallas_chained_products.py")["two_layers"]


def in_jax(x, w):
    return jax.nn.logsumexp(jnp.matmul(x, w.T, preferred_element_type=F32), axis=1)


def test_logsumexp_with_ragged_tiles_and_large_logits(anywhere):
    tokens, vocabulary = (4104, 5000) if anywhere == "card" else (136, 200)
    x, w = integers((tokens, 128), seed=1), integers((vocabulary, 128), seed=2)
    # Every logit of this row is below the zeros that are loaded past the vocabulary's end.
    x[5], x[5, 0], w[:, 0] = 0, -50, 3
    np.testing.assert_allclose(logsumexp(x, w), on_cpu(in_jax, x, w), rtol=1e-6)


@pytest.mark.parametrize("widths", [(128, 64), (64, 128)], ids=str)
def test_chained_products(anywhere, widths):
    shapes = (40008 if anywhere == "card" else 392, 64), (64, widths[0]), widths
    x, w1, w2 = (integers(shape, F16, seed, bound=1) for seed, shape in enumerate(shapes))
    hidden = np.maximum(exact_einsum("mk,kn", x, w1), 0)
    assert_same(two_layers(x, w1, w2), exact_einsum("mk,kn", hidden, w2).astype(F16))


def loss(normaliser, matmul):
    return lambda x, w1, w2: normaliser(matmul(x, w1), w2).sum()


def ours(implementation):
    """The user's kernel runs forward, and our products run before it and in its gradient."""

    def matmul(a, b, **keywords):
        return gm.matmul(a, b, implementation=implementation, **keywords)

    def forward(x, w):
        out = logsumexp(x, w)
        return out, (x, w, out)

    def backward(saved, g):
        x, w, out = saved
        logits = matmul(x, w.T, preferred_element_type=F32)
        weights = (jnp.exp(logits - out[:, None]) * g[:, None]).astype(x.dtype)
        return matmul(weights, w), matmul(weights.T, x)

    normaliser = jax.custom_vjp(lambda x, w: logsumexp(x, w))
    normaliser.defvjp(forward, backward)
    return jax.jit(jax.value_and_grad(loss(normaliser, matmul), (0, 1, 2)))


LAYERS = [integers(s, F16, i, bound=1) / 4 for i, s in enumerate([(128, 64), (64, 64), (200, 64)])]


def test_a_user_s_kernel_and_our_ops_in_one_differentiated_function(anywhere):
    actual = ours("cuda" if anywhere == "card" else "xla")(*LAYERS)
    expected = on_cpu(jax.value_and_grad(loss(in_jax, jnp.matmul), (0, 1, 2)), *LAYERS)
    for x, y in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(x, y, atol=0.004 * np.abs(y).max())


@needs_cuda_tools
def test_that_function_holds_both_kinds_of_kernel():
    text = lower_for_hopper(ours("cuda"), *LAYERS)
    assert (text.count("@mosaic_gpu"), launches_in(text)) == (1, 6)


def test_store_tile_needs_no_pipeline_and_drops_what_is_outside(anywhere):
    def body(out, staging):
        value = plgpu.broadcasted_iota(jnp.int32, (128, 192), 1, layout=plgpu.Layout.WGMMA)
        gmp.store_tile(out, value, 0, 0, staging)
        plgpu.wait_smem_to_gmem(0)

    staging = gmp.swizzled((2, 64, 64), F16)
    kernel = plgpu.kernel(body, out_type=spec(72, 64, dtype=F16), scratch_types=[staging])
    assert_same(gmp.apply_options(kernel)(), np.broadcast_to(np.arange(64, dtype=F16), (72, 64)))


def test_a_kernel_is_traced_when_it_is_called(anywhere):
    @jax.jit
    def each_scale():
        results = []
        for scale in (1.0, 2.0):

            def body(out):
                out[...] = jnp.full(128, scale, F32)  # noqa: B023

            results.append(gmp.apply_options(plgpu.kernel(body, out_type=spec(128, dtype=F32)))())
        return results

    assert [x[0] for x in each_scale()] == [1, 2]


def test_split_k_on_slices_with_tiles_of_one_s_own(anywhere):
    a, b = integers((128, 128), seed=1), integers((128, 64), seed=2)
    pipeline = gmp.Pipeline(BF16, 64, gm.GemmConfig(tile_n=64, cluster_m=1))
    halves = [(slice(64 * i, 64 * i + 64), gmp.Tile(0, 0, step=i)) for i in range(2)]

    def body(a, b, out, scratch, staging):
        def produce(producer):
            for k, tile in halves:
                gmp.load_AB(producer, a.at[:, k], b.at[k], tile)

        def consume(consumer):
            for columns, tile in halves:
                with gmp.main_loop(consumer, tile) as part:
                    own = staging.at[consumer.index]
                    gmp.store_tile(out.at[:, columns], part, consumer.first_row, 0, own)

        pipeline.run(scratch, produce, consume)

    scratch, mesh = (
        [pipeline.scratch, pipeline.staging(F32)],
        gmp.TileScheduler(pipeline, 128, 64).mesh,
    )
    kernel = plgpu.kernel(body, out_type=spec(128, 128, dtype=F32), scratch_types=scratch, **mesh)
    with jax.enable_x64(True):
        parts = gmp.apply_options(kernel)(a, b)
    assert_same(parts[:, :64] + parts[:, 64:], exact_einsum("mk,kn", a, b).astype(F32))


def trace(a=(64, 64), b=(64, 64), out=(64, 64), dtype=BF16, warpgroup=0, k=None, m=None):
    pipeline = gmp.Pipeline(BF16, 64)
    scheduler = gmp.TileScheduler(pipeline, 64, 64)

    def body(a, b, out, scratch, staging):
        def consume(consumer):
            @scheduler.for_each_tile
            def _(tile):
                with gmp.main_loop(consumer, tile) as accumulator:
                    gmp.store_tile(out.at[:m], accumulator, tile.m, tile.n, staging.at[warpgroup])

        def produce(producer):
            scheduler.for_each_tile(lambda tile: gmp.load_AB(producer, a, b.at[:k], tile))

        pipeline.run(scratch, produce, consume)

    scratch = pipeline.scratch, pipeline.staging(BF16)
    kernel = plgpu.kernel(body, out_type=spec(*out), scratch_types=scratch, **scheduler.mesh)
    jax.eval_shape(kernel, spec(*a, dtype=dtype), spec(*b))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gmp.Pipeline(jnp.int8, 64), TypeError, "dtype must be .*; got int8"),
        (lambda: gmp.Pipeline(F32, 64), ValueError, "only transpose_b=True"),
        (lambda: gmp.Pipeline(BF16, 0), ValueError, "depth must be at least 1"),
        (lambda: gmp.Pipeline(BF16, 64, {}), TypeError, "config must be a jax_gpumem.GemmConfig"),
        (lambda: gmp.Pipeline(BF16, 64, gm.GemmConfig(stages=9)), ValueError, "at most 4 stages"),
        (lambda: gmp.Pipeline(BF16, 64).product_scratch(100), ValueError, "columns must be"),
        (lambda: gmp.TileScheduler(gmp.Pipeline(BF16, 64), 0, 8), ValueError, "must be from 1"),
        (lambda: gmp.swizzled((8, 48), BF16), ValueError, "8 rows and of 64 columns"),
        (lambda: trace(a=(60, 64)), ValueError, r"a has shape \(60, 64\)"),
        (lambda: trace(a=(2, 64, 64)), ValueError, "a must be a matrix of bfloat16"),
        (lambda: trace(dtype=F16), ValueError, "a must be a matrix of bfloat16; got float16"),
        (lambda: trace(b=(128, 64)), ValueError, r"\[64, 128\], but the pipeline's depth is 64"),
        (lambda: trace(b=(56, 64)), ValueError, r"\[64, 56\], but the pipeline's depth is 64"),
        (lambda: trace(k=56), ValueError, "axis 0 of b is a slice of 56 .* multiple of 64"),
        (lambda: trace(m=56), ValueError, "axis 0 of out is a slice of 56 .* multiple of 64"),
        (lambda: trace(out=(64, 72)), ValueError, r"out has shape \(64, 72\)"),
        (lambda: trace(out=(2, 64, 64)), ValueError, "out must be a matrix"),
        (lambda: trace(warpgroup=slice(None)), ValueError, "one warpgroup's own"),
    ],
)
def test_misuse_is_named(call, error, message):
    with gm.options(arch="sm_90a"), pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("arch", "call", "message"),
    [
        ("sm_80", lambda: gmp.Pipeline(BF16, 64), "the card is sm_80"),
        ("sm_100a", lambda: gmp.Pipeline(BF16, 64).product_scratch(64), "needs cluster_m=1"),
    ],
)
def test_what_a_card_cannot_run_is_named(arch, call, message):
    with gm.options(arch=arch), pytest.raises(gm.UnsupportedError, match=message):
        call()
