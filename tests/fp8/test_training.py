"""`fp8_dot_general`: its products, its derivatives, and a model that trains through it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_gpumem as gm
from tests.fp8.reference import STRIP, TILE, block_shapes, rounded
from tests.helpers import BF16, F32, ON_CUDA, assert_same, on_cpu, spec

pytestmark = pytest.mark.slow

PLAIN = ((1,), (0,)), ((), ())


@pytest.fixture(params=["xla", ON_CUDA])
def named(request):
    with gm.options(implementation=request.param), jax.default_matmul_precision("highest"):
        yield


def test_each_product_rounds_its_operands_along_its_own_k(place):
    rng = np.random.default_rng(0)
    m, n, k = (9, 16, 144) if place == "simulated" else (300, 520, 400)
    x, w, g = (rng.normal(size=shape).astype(F32) for shape in [(m, k), (k, n), (m, n)])

    def step(x, w, g):
        y, pull_back = jax.vjp(lambda x, w: gm.fp8_dot_general(x, w, PLAIN), x, w)
        return y, *pull_back(g)

    expected = (
        rounded(x, STRIP) @ rounded(w.T, TILE).T,
        rounded(g, STRIP) @ rounded(w, TILE).T,
        rounded(x.T, STRIP) @ rounded(g.T, STRIP).T,
    )
    for found, wanted in zip(jax.jit(step)(x, w, g), expected, strict=True):
        # The tensor cores' short sums err by this, and other blocks would by thirty times as much.
        np.testing.assert_allclose(found, wanted, atol=1e-3 * abs(wanted).max())


def signs(shape, seed):
    """Rounding them to fp8 changes nothing."""
    return np.random.default_rng(seed).choice(np.float32([-448, 0, 448]), shape) / 64


AXES = {
    "a dense layer": ((2, 3, 8), (8, 2, 4), (((2,), (0,)), ((), ()))),
    "batched, two summed": ((3, 2, 4, 5), (5, 6, 3, 2), (((3, 0), (0, 2)), ((1,), (3,)))),
    "two vectors": ((8,), (8,), (((0,), (0,)), ((), ()))),
}


@pytest.mark.parametrize(("lhs", "rhs", "numbers"), AXES.values(), ids=AXES)
def test_any_axes_forward_and_backward(named, lhs, rhs, numbers):
    def step(dot, x, w):
        y, pull_back = jax.vjp(lambda x, w: dot(x, w, numbers), x, w)
        return y, *pull_back(jnp.full_like(y, 7))

    operands = signs(lhs, 1), signs(rhs, 2)
    found = jax.jit(functools.partial(step, gm.fp8_dot_general))(*operands)
    assert_same(found, on_cpu(functools.partial(step, lax.dot_general), *operands))


@pytest.mark.parametrize(
    "specs",
    [[("x", None), (None, None)], [("x", "y"), ("y", None)], [(None, None), (None, "y")]],
    ids=str,
)
def test_an_explicit_mesh(specs):
    mesh = jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu"))
    operands, result = (signs((6, 260), 1), signs((260, 260), 2)), jax.P(specs[0][0], specs[1][1])

    @jax.jit
    def step(x, w):
        sharding = result if jax.typeof(x).sharding.mesh.explicit_axes else None
        product = lambda x, w: gm.fp8_dot_general(x, w, PLAIN, out_sharding=sharding)  # noqa: E731
        y, pull_back = jax.vjp(product, x, w)
        (a, a_scales), (b, b_scales) = gm.quantize(x, STRIP), gm.quantize(w, TILE)
        return y, *pull_back(y * 0 + 7), a, a_scales, b, b_scales

    expected = on_cpu(step, *operands)
    with jax.set_mesh(mesh):
        found = step(*(jax.device_put(x, jax.P(*s)) for x, s in zip(operands, specs, strict=True)))
    assert jax.typeof(found[0]).sharding.spec == result
    assert_same(found, expected)


def test_export_with_any_number_of_rows():
    def both(x, w):
        (a, a_scales), (b, b_scales) = gm.quantize(x, STRIP), gm.quantize(w.T, TILE)
        gradient = jax.grad(lambda w: 7 * gm.fp8_dot_general(x, w, PLAIN).sum())(w)
        return gm.scaled_matmul(a, b, a_scales, b_scales, **block_shapes([STRIP, TILE])), gradient

    x, w = signs((130, 200), 1), signs((200, 8), 2)
    (rows,) = jax.export.symbolic_shape("rows")
    exported = jax.export.export(jax.jit(both), platforms=["cpu"])(spec(rows, 200, dtype=F32), w)
    assert_same(on_cpu(exported.call, x, w), (x @ w, 7 * x.T @ np.ones((130, 8), F32)))


def test_a_step_is_nine_kernels_and_no_transposition():
    def step(x, w, g):
        y, pull_back = jax.vjp(lambda x, w: gm.fp8_dot_general(x, w, PLAIN), x, w)
        return y, *pull_back(g)

    with gm.options(arch="sm_90a"):
        entries = gm.explain(step, *[spec(4096, 4096)] * 3)
    assert [x.implementation for x in entries] == ["cuda"] * 9
    assert not any("copied" in x.reason for x in entries)


def test_bad_arguments_are_named():
    x = signs((3, 8), 1)
    with pytest.raises(TypeError, match="takes and gives floats; lhs is int32"):
        gm.fp8_dot_general(np.ones((2, 2), np.int32), np.ones((2, 2), np.int32), PLAIN)
    with pytest.raises(TypeError, match="contracting dimensions to have the same shape"):
        gm.fp8_dot_general(x, x, PLAIN)
    with pytest.raises(TypeError, match="fp8_dot_general needs two pairs for dimension_numbers"):
        gm.fp8_dot_general(x, x.T, None)


@pytest.mark.parametrize("implementation", ["xla", ON_CUDA])
def test_a_flax_model_follows_the_bfloat16_loss_curve(implementation):
    from flax import linen

    rng = np.random.default_rng(0)
    x = rng.normal(size=(512, 160)).astype(F32)
    target = np.tanh(x @ rng.normal(size=(160, 32)) / 12).astype(F32)

    def losses(dot_general):
        dense = functools.partial(linen.Dense, dtype=BF16, dot_general=dot_general)
        model = linen.Sequential([dense(256), linen.gelu, dense(32)])

        def step(weights, _):
            loss, gradients = jax.value_and_grad(
                lambda weights: jnp.square(model.apply(weights, x) - target).sum(1).mean()
            )(weights)
            return jax.tree.map(lambda w, g: w - 0.03 * g, weights, gradients), loss

        return jax.jit(lambda: lax.scan(step, model.init(jax.random.key(0), x), length=60)[1])()

    plain = losses(None)
    ours = losses(functools.partial(gm.fp8_dot_general, implementation=implementation))
    assert plain[-1] < plain[0] / 10
    assert not np.array_equal(ours, plain)
    np.testing.assert_allclose(ours, plain, rtol=0.05)
