"""Every use of a value sees the same number, so a guard protects the branch that it chooses."""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem._epilogue.wide_sums import with_wide_sums
from tests.accelerate.checks import BIAS, EXACT, W, X, normal, ours
from tests.fused.test_scalar_code import run_on_host, side_by_side
from tests.helpers import (
    BF16,
    F16,
    F32,
    ON_CUDA,
    ON_PALLAS,
    assert_same,
    integers,
    needs_cuda_tools,
    spec,
)


def distances(u):
    cosines = u @ u.T
    return jnp.where(cosines <= 1, jnp.sqrt(2 - 2 * cosines), 0)


def fractions(x, w):
    y = x @ w * 3.3
    return y - jnp.floor(y)


def unit_vectors(*shape, dtype):
    u = normal(*shape)
    return (u / np.linalg.norm(u, axis=1, keepdims=True)).astype(dtype)


def check_guards(rows, depth, dtype):
    u, x = unit_vectors(rows, depth, dtype=dtype), normal(rows, depth, dtype=dtype)
    for fn, args, limit in (distances, [u], 2), (fractions, [x, x.T], 1):
        (entry,) = gm.explain(gm.accelerate(fn), *args)
        assert (entry.op, "XLA runs" in entry.reason) == ("fused_matmul", False)
        found = np.asarray(jax.jit(gm.accelerate(fn))(*args), F32)
        assert ((found >= 0) & (found <= limit)).all()


def test_a_kernel_makes_no_nan_and_no_negative_fraction(place):
    check_guards(40, 64, BF16)


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("implementation", [ON_CUDA, ON_PALLAS])
def test_nor_does_it_at_full_size(implementation, dtype):
    with gm.options(implementation=implementation):
        check_guards(4096, 1024, dtype)


# Each is spelt in two ways, which JAX rounds alike.
TERMS = [
    (lambda p, y: p, lambda p, y: p),
    (lambda p, y: p * y, lambda p, y: y * p),
    (lambda p, y: p * p, lambda p, y: p**2),
    (lambda p, y: p * 1.7 + y, lambda p, y: y + 1.7 * p),
    (lambda p, y: (p - y) * 0.3, lambda p, y: 0.3 * (p - y)),
    (lambda p, y: -p * y - p, lambda p, y: y * -p - p),
]
# Each is finite and not negative, if both of its arguments are the same number.
GUARDS = [
    lambda t, same: jnp.where(t <= 1, jnp.sqrt(1 - same), t),
    lambda t, same: jnp.where(t > -1, 1 / (same + 1), -t),
    lambda t, same: same - jnp.floor(t),
    lambda t, same: jnp.ceil(t) - same,
    lambda t, same: jnp.sqrt(jnp.maximum(t, 0.5) - same),
    lambda t, same: jnp.sign(t - 0.25) * (same - 0.25),
]


def guarded(first, second, guard):
    return lambda p, y: guard(*(f(g(p, y), y) for f, g in zip(first, second, strict=True)))


def expression_in_a_kernel(epilogue, dtype):
    fn = gm.accelerate(lambda x, w, y: epilogue(x @ w, y))
    shapes = spec(8, 16, dtype=dtype), spec(16, 16, dtype=dtype), spec(8, 16, dtype=dtype)
    with gm.options(implementation="cuda"):
        (equation,) = jax.make_jaxpr(fn)(*shapes).eqns
    return equation.params["epilogue"].extraction.expression


@needs_cuda_tools
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_random_guarded_expressions(dtype, tmp_path):
    cases = random.Random(np.dtype(dtype).name).sample(
        [*itertools.product(TERMS, TERMS, GUARDS)], 24
    )
    epilogues = [guarded(*case) for case in cases]
    sums, y = normal(20_000) * 2, normal(20_000, dtype=dtype, seed=1) * 2
    as_written = [expression_in_a_kernel(x, dtype) for x in epilogues]
    as_run = [with_wide_sums(x) for x in as_written if dtype == BF16]
    found = run_on_host(tmp_path, side_by_side(as_written + as_run), [sums], [y])
    assert (np.isfinite(found) & (found >= 0)).all()
    if dtype == BF16:  # XLA's CPU compiler may merge a float32 or float16 product into a sum.
        in_jax = jax.jit(lambda *xs: [f(*xs) for f in epilogues], compiler_options=EXACT)
        assert_same(list(found[: len(cases)].astype(dtype)), in_jax(sums.astype(dtype), y))


def test_a_kernel_rounds_after_each_step(place):
    def fn(x, w, y):
        product = x @ w
        return product, ((product + y) * 1.7 - y) * -product + y

    for dtype in BF16, F16:
        x, w, y = (z.astype(dtype) for z in (X, W, BIAS))
        assert ours(gm.accelerate(fn), x, w, y) == {"fused": 1}
        product, found = map(np.asarray, jax.jit(gm.accelerate(fn))(x, w, y))
        assert_same(found, ((product + y) * np.array(1.7, dtype) - y) * -product + y)


# Each takes a product, a bias, a residual, and the rounding that a kernel does.
SUMS = {
    "bias": lambda p, b, r, rounded: rounded(p + b),
    "residual": lambda p, b, r, rounded: rounded(r + (p + b)),
    "factor": lambda p, b, r, rounded: rounded(r + 0.75 * (p + b)),
    "activation": lambda p, b, r, rounded: rounded(jnp.abs(rounded(p + b)) + r),
    "last factor": lambda p, b, r, rounded: rounded(0.75 * rounded(p + b)),
    "two uses": lambda p, b, r, rounded: rounded(rounded((y := rounded(p + b)) + r) - y),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", SUMS)
def test_a_product_that_is_only_added_to_is_rounded_afterwards(place, name):
    """The products have more bits than bfloat16, and float32 holds all their sums exactly."""
    x, w = integers((24, 64), BF16, 0, 60), integers((64, 32), BF16, 1, 60)
    bias, residual = integers((32,), BF16, 2, 7), integers((24, 32), BF16, 3, 99)
    fn = gm.accelerate(lambda x, w, *rest: SUMS[name](x @ w, *rest, lambda y: y))
    (entry,) = gm.explain(fn, x, w, bias, residual)
    assert (entry.op, entry.implementation) == ("fused_matmul", "cuda")
    assert "XLA runs" not in entry.reason

    def rounded(y):
        return np.asarray(y).astype(BF16).astype(F32)

    product = x.astype(F32) @ w.astype(F32)
    expected = SUMS[name](product, bias.astype(F32), residual.astype(F32), rounded)
    found = jax.jit(fn)(x, w, bias, residual)
    assert_same(found, expected.astype(BF16))


def guarded_by_a_copy(u):
    return jnp.where(u @ u.T <= 1, jnp.sqrt(-2 * (u @ u.T) + 2), 0)


@jax.jit
def cosines_and_distances(u):
    cosines = u @ u.T
    return cosines, jnp.sqrt(-2 * cosines + 2)


def guarded_by_another_call(u):
    return jnp.where(cosines_and_distances(u)[0] <= 1, cosines_and_distances(u)[1], 0)


def cancelling(u):
    squares = jnp.square(u.astype(F32)).sum(1).astype(BF16)
    return jnp.sqrt((-2 * (u @ u.T) + squares[:, None] + squares).min(1))


@pytest.mark.sweep
@pytest.mark.parametrize("fn", [guarded_by_a_copy, guarded_by_another_call, cancelling])
def test_a_sum_under_a_root_is_rounded_as_written(place, fn):
    u = unit_vectors(32, 64, dtype=BF16)
    entries = gm.explain(gm.accelerate(fn), u)
    assert any(x.op.endswith("_matmul") and "XLA runs" not in x.reason for x in entries)
    assert np.isfinite(jax.jit(gm.accelerate(fn))(u)).all()


def squared_distances(u):
    return -2 * (u @ u.T) + 2


def twice_round(body, x):
    return jax.lax.scan(lambda carry, _: body(carry), x, length=2)


ROOTS = {
    "after a checkpoint": lambda u: jnp.sqrt(jax.checkpoint(squared_distances)(u)),
    "after a loop": lambda u: jnp.sqrt(jax.lax.map(squared_distances, jnp.stack([u, u]))[0]),
    "after a branch": lambda u: jnp.sqrt(
        jax.lax.cond(u[0, 0] < 9, squared_distances, lambda u: u[:, :32], u)
    ),
    "in a checkpoint": lambda u: jax.checkpoint(jnp.sqrt)(squared_distances(u)),
    "in a loop": lambda u: jax.lax.map(jnp.sqrt, squared_distances(u)),
    "in the next turn": lambda u: twice_round(
        lambda x: (squared_distances(u), jnp.sqrt(x)), u[:, :32]
    )[1][1],
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", ROOTS)
def test_so_is_a_sum_whose_root_is_in_another_body(place, name):
    u = unit_vectors(32, 64, dtype=BF16)
    fn = gm.accelerate(ROOTS[name])
    assert any(x.op == "fused_matmul" and "XLA runs" not in x.reason for x in gm.explain(fn, u))
    rounded = (u.astype(F32) @ u.astype(F32).T).astype(BF16)
    assert np.isfinite(np.asarray(jax.jit(fn)(u))[rounded <= 1]).all()


def test_two_copies_of_a_product_are_one_number(place):
    def fn(x, w, y):
        return x @ w, x @ w + y

    assert ours(gm.accelerate(fn), X, W, BIAS)["fused"] == 1
    x, w, y = (z.astype(BF16) for z in (X, W, BIAS))
    product, total = map(np.asarray, jax.jit(gm.accelerate(fn))(x, w, y))
    assert_same(total, product + y)


def test_a_float16_mask_does_not_overflow(place):
    x, w = np.ones((24, 64), F16), np.full((64, 32), -10 / 64, F16)
    mask, bias = np.full((24, 32), np.finfo(F16).min), np.full(32, -10, F16)
    fn = gm.accelerate(lambda x, w, mask, bias: x @ w + mask + bias)
    assert ours(fn, x, w, mask, bias) == {"fused": 1}
    assert_same(jax.jit(fn)(x, w, mask, bias), mask)


@pytest.mark.usefixtures("takes_all")
def test_a_value_whose_last_bit_matters_is_computed_once():
    def fn(x, w):
        y = x @ w + BIAS
        s = jax.nn.sigmoid(y)
        return jnp.log1p(-s), (s < 1) & (y > 0)

    equations = jax.make_jaxpr(gm.accelerate(fn))(X, W).eqns
    (kernel,) = (x for x in equations if "epilogue" in x.params)
    assert len(kernel.outvars) == 3
    assert "logistic" not in [x.primitive.name for x in equations]


def test_a_gradient_outside_sees_the_values_that_the_kernel_wrote(place):
    """The quotient of sigmoid's slope and `1 - p` is `p` only if both have the same `p`."""
    x, w = np.linspace(3, 5.4, 1024).reshape(16, 64).astype(BF16), np.eye(64, dtype=BF16)
    model = gm.accelerate(lambda x: jax.nn.sigmoid(x @ w))
    loss = jax.grad(lambda x: -jnp.log(1 - model(x)).astype(F32).sum())
    assert gm.explain(loss, x)[0].op == "fused_matmul"
    np.testing.assert_allclose(jax.jit(loss)(x).astype(F32), jax.nn.sigmoid(x.astype(F32)), 0.02)
