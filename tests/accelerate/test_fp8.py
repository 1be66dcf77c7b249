"""Products of two arrays of fp8 values, as flax, qwix and people write them."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jax_gpumem as gm
from tests.accelerate.checks import assert_close, compare, decisions, normal, side_by_side
from tests.fp8.reference import E4M3, E5M2
from tests.helpers import BF16, F16, F32, integers, needs_cuda_tools, spec

pytestmark = [needs_cuda_tools, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
qwix = pytest.importorskip("qwix")

A, B = integers((6, 256), E5M2), integers((256, 8), E4M3, seed=1)
EXPERTS, SIZES = integers((3, 256, 8), E4M3, seed=2), np.int32([1, 0, 4])
STAND_IN = {"fp8_stand_in": 1}
dot = functools.partial(jnp.dot, preferred_element_type=F32)


def scales(*shape):
    return 0.25 + abs(normal(*shape))


def widened(values, scale):
    return values.astype(F32) * scale


def in_blocks(values, scale):
    for axis, (size, count) in enumerate(zip(values.shape, scale.shape, strict=True)):
        scale = scale.repeat(size // count, axis)
    return widened(values, scale)


def with_qwix(product, lhs, rhs):
    return lambda x, w, *sizes: product(
        qwix.quantize(x, E4M3, **lhs), qwix.quantize(w, E4M3, **rhs), *sizes
    )


def along(*axes, **keywords):
    return {"channelwise_axes": axes, **keywords}


QWIX_BY_ROWS = with_qwix(qwix.dot, along(0), along(1))
QWIX_BY_TILES = with_qwix(qwix.dot, along(0, tiled_axes={1: 128}), along(1, tiled_axes={0: 128}))
X, W = normal(6, 256), normal(256, 8)
# A function, its arguments, and the shapes of the kernel's first operands.
DENSE, RAGGED = [(6, 256), (8, 256)], [(6, 256), (3, 8, 256), (3,)]
FORMS = {
    "no scales": (dot, (A, B), DENSE),
    "scales after": (lambda a, b, s, t: t * dot(a, b) / s, (A, B, scales(6, 1), scales(8)), DENSE),
    "one before and one after": (
        lambda a, b, s, t: (a.astype(F32) @ widened(b, t)) * s,
        (A, B, scales(6, 1), scales(8)),
        DENSE,
    ),
    "blocks": (
        lambda a, b, s, t: in_blocks(a, s) @ in_blocks(b, t),
        (A, B, scales(6, 2), scales(2, 2)),
        [*DENSE, (6, 2), (2, 2)],
    ),
    "batched, and transposed": (
        lambda a, b, s: jnp.einsum("bmk,bkn->bnm", widened(a, s), b.astype(F32)),
        (A.reshape(3, 2, 256), EXPERTS, scales(3, 1, 1)),
        [(3, 8, 256), (3, 2, 256)],
    ),
    "two contracted axes": (
        lambda a, b, s: jnp.einsum("hmd,dhn->mn", widened(a, s), b.astype(F32)),
        (A.reshape(2, 6, 128), B.reshape(128, 2, 8), scales(2, 1, 1)),
        [*DENSE, (1, 2), (1, 1)],
    ),
    "ragged": (
        functools.partial(lax.ragged_dot, preferred_element_type=F32),
        (A.astype(E4M3), EXPERTS, SIZES),
        RAGGED,
    ),
    "qwix, by rows": (QWIX_BY_ROWS, (X, W), DENSE),
    "qwix, by tiles": (QWIX_BY_TILES, (X, W), [*DENSE, (6, 2), (8, 2)]),
    "qwix, ragged": (
        with_qwix(qwix.ragged_dot, along(0), along(0, 2)),
        (X, normal(3, 256, 8), SIZES),
        RAGGED,
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", FORMS)
def test_a_form_becomes_one_scaled_product(takes_all, name):
    fn, args, shapes = FORMS[name]
    assert compare(fn, *args)["fp8_stand_in"] == 1
    assert takes_all[0][: len(shapes)] == shapes


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: (a.astype(F32) + 1) @ b.astype(F32),
        lambda a, b: (a.astype(F32) / 2).astype(np.int8).astype(F32) @ b.astype(F32),
        lambda a, b: (3 / (a.astype(F32) * 2)) @ b.astype(F32),
        lambda a, b: widened(a, scales(256)) @ b.astype(F32),
        lambda a, b: jnp.dot(widened(a, scales(6, 1)), b.astype(F32), precision="highest"),
    ],
    ids=["shifted", "rounded", "inverted", "a scale for each step of K", "float32 at its highest"],
)
def test_what_the_kernel_does_not_compute(takes_all, fn):
    assert "fp8_stand_in" not in compare(fn, A, B)


@pytest.mark.parametrize(
    "after",
    [lambda y: y * scales(6, 8), lambda y: y.sum(0), lambda y: 2 / y, lambda y: (y * 2, y)],
    ids=["a whole matrix", "a sum of rows", "a reciprocal", "two uses"],
)
def test_work_that_is_no_scale_stays_after_the_product(takes_all, after):
    assert compare(lambda a, b: after(dot(a, b)), A, B) == STAND_IN


def after_a_layer(a, b):
    values, hidden = jax.jit(lambda x: ((h := (x @ x.T) @ x).astype(E4M3), h))(a.astype(F32) / 64)
    return dot(values, b), hidden


@pytest.mark.parametrize(
    ("fn", "products"),
    [(after_a_layer, 3), (lambda a, b: (y := dot(a[:1], b)) * y, 1)],
    ids=["those in the call that made its operand", "itself, for the square of one row"],
)
def test_no_product_runs_twice(takes_all, fn, products):
    assert jax.jit(gm.accelerate(fn)).lower(A, B).as_text().count("stablehlo.dot_gen") == products


@pytest.mark.parametrize("count", [0, *jax.export.symbolic_shape("n")], ids=str)
def test_an_operand_that_sums_no_known_number_of_terms(count):
    fn = gm.accelerate(lambda x, b: x.reshape(count, 6, 256).sum(0) @ b.astype(F32))
    assert jax.eval_shape(fn, spec(count, 6 * 256, dtype=F32), B).shape == (6, 8)


def test_unscaled_sums_beyond_float16(takes_all):
    a, b = np.full((2, 16), 448, E4M3), np.full((16, 8), 448, E4M3)
    compare(lambda a, b: (a.astype(F16) / 256) @ (b.astype(F16) / 256), a, b)


def scaled_before(a, b, s, t):
    return widened(a, s) @ widened(b, t)


@pytest.mark.parametrize(
    "under",
    [
        lambda f: jax.grad(lambda *xs: f(*xs).sum(), (0, 1, 2, 3)),
        lambda f: jax.hessian(lambda *xs: jnp.square(f(*xs)).sum(), 2),
        lambda f: lambda a, b, s, t: jax.vmap(f, (None, None, 0, None))(a, b, s + s.T, t),
        lambda f: lambda a, *xs: jax.linear_transpose(lambda a: f(a, *xs), a)(np.ones((6, 8), F32)),
    ],
    ids=["grad", "hessian", "vmap", "linear_transpose"],
)
def test_transformations_are_jax_s(takes_all, under):
    a, b = A[:, :6], B[:6]
    compare(scaled_before, a, b, scales(6, 1), scales(8), under=under)


def test_outside_jit(takes_all):
    args = jax.device_put((A, B, scales(6, 1), scales(8)))
    assert_close(gm.accelerate(scaled_before)(*args), scaled_before(*args))
    assert takes_all[0][:2] == DENSE


def test_checkify_reports_the_plain_error():
    fn = checkify.checkify(gm.accelerate(lambda a, b: dot(a, b) / 0), checkify.div_checks)
    with gm.options(implementation="cuda", interpret=True):
        assert "division by zero" in jax.jit(lambda *xs: fn(*xs)[0])(A, B).get()


RECIPES = pytest.mark.parametrize("recipe", [nn.Fp8DotGeneralOp, nn.Fp8DirectDotGeneralOp])


def flax_loss(recipe, features, dtype):
    model = nn.Dense(features, dtype=dtype, dot_general_cls=functools.partial(recipe, 4))
    return model, lambda variables, x: jnp.sin(model.apply(variables, x).astype(F32)).sum()


def flax_case(recipe):
    """Its history is already filled, so that no scale is 1."""
    (model, loss), x = flax_loss(recipe, 16, F32), normal(2, 8, 32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda x: normal(*x.shape) + 2 * (x.shape == (4,)), shapes)
    return loss, variables, x


@pytest.mark.slow
@RECIPES
def test_flax_trains_on_the_kernel(place, recipe):
    loss, *args = flax_case(recipe)
    step = jax.value_and_grad(loss, (0, 1))
    found = gm.explain(gm.accelerate(step), *args)
    assert [(x.op, x.implementation) for x in found] == [("scaled_matmul", "cuda")] * 3
    # The "gradients" include the new scales and their histories.
    assert_close(
        *side_by_side(gm.accelerate(step), step, *args), 1e-5 if place == "simulated" else 1e-3
    )


@RECIPES
def test_flax_s_rules_survive_a_gradient_outside(takes_all, recipe):
    loss, *args = flax_case(recipe)
    compare(loss, *args, under=functools.partial(jax.value_and_grad, argnums=(0, 1)))
    assert takes_all[0][:2] == [(16, 32), (16, 32)]


@RECIPES
def test_flax_s_products_are_found_across_calls(recipe):
    (model, loss), x = flax_loss(recipe, 256, BF16), spec(4, 128, 256)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    with gm.options(implementation="cuda"):
        for fn, count in (loss, 1), (jax.grad(jax.jit(loss), (0, 1)), 3):
            assert [x.op for x in decisions(fn, variables, x)] == ["scaled_matmul"] * count


LARGE, FEW = spec(8192, 8192, dtype=E4M3), spec(16, 8192, dtype=E4M3)
MANY = spec(8, 8192, 8192, dtype=E4M3), spec(8, dtype=np.int32)
to_bf16 = functools.partial(jnp.dot, preferred_element_type=BF16)
COLUMNS = spec(8192, dtype=F32)


def by_columns(a, b, s):
    return (dot(a, b) * s).astype(BF16)


DEFAULTS = {
    "K last in both": (lambda a, b, s: by_columns(a, b.T, s), (LARGE, LARGE, COLUMNS), "cuda"),
    "no scale to fuse": (lambda a, b: to_bf16(a, b.T), (LARGE, LARGE), "xla"),
    "two transpositions": (lambda a, b, s: by_columns(a.T, b, s), (LARGE, LARGE, COLUMNS), "xla"),
    "a transposition to decode": (by_columns, (FEW, LARGE, COLUMNS), "xla"),
    "a scale whose reciprocal may overflow": (
        lambda a, b, s: (dot(a, b.T) / s).astype(BF16),
        (LARGE, LARGE, spec(8192, 1, dtype=F32)),
        "xla",
    ),
    "small": (by_columns, (A, B, scales(8)), "xla"),
    "tiles, which XLA has no product for": (QWIX_BY_TILES, (spec(8192, 8192),) * 2, "cuda"),
    "ragged": (
        functools.partial(lax.ragged_dot, preferred_element_type=BF16),
        (LARGE, *MANY),
        "cuda",
    ),
}


@pytest.mark.parametrize("name", DEFAULTS)
def test_what_the_default_picks(name):
    fn, args, implementation = DEFAULTS[name]
    (entry,) = decisions(fn, *args)
    assert entry.implementation == implementation
    assert entry.op.startswith("scaled") == (implementation == "cuda")


@pytest.mark.parametrize(
    ("recipe", "dtype", "kernels"),
    [
        (nn.Fp8DotGeneralOp, BF16, 3),
        (nn.Fp8DotGeneralOp, F32, 1),  # Its backward products ask for float32 at its highest.
        (nn.Fp8DirectDotGeneralOp, BF16, 0),
    ],
)
def test_what_the_default_takes_of_flax_s_step(recipe, dtype, kernels):
    (model, loss), x = flax_loss(recipe, 14336, dtype), spec(8192, 4096)
    found = decisions(jax.grad(loss, (0, 1)), jax.eval_shape(model.init, jax.random.key(0), x), x)
    assert sorted(x.implementation for x in found) == ["cuda"] * kernels + ["xla"] * (3 - kernels)


def test_jax_s_own_product_runs_where_the_kernel_is_not_the_default():
    fn, args, _ = DEFAULTS["K last in both"]
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    split = [x.update(sharding=jax.NamedSharding(mesh, jax.P("rows"))) for x in args]
    (entry,) = decisions(fn, *split)
    assert (entry.implementation, "between devices" in entry.reason) == ("xla", True)
    (entry,) = gm.explain(gm.accelerate(fn), *args)
    assert "the platform is cpu" in entry.reason
    text = jax.jit(gm.accelerate(fn)).lower(*args).as_text()
    assert "8192xf8E4M3FN>) -> tensor<8192x8192xf32>" in text.partition("dot_general")[2]
