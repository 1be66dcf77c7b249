"""Attention is found on either side of a transformation, and so is the formula of its mask."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_gpumem as gm
from tests.accelerate.attention.checks import K, Rewritten, by_hand, causal, inputs, trained
from tests.accelerate.checks import gradient
from tests.helpers import F32

pytestmark = pytest.mark.usefixtures("in_float32")

LENGTHS = np.array([6, 3], np.int32)


def mask_of(lengths):
    return causal() & (jnp.arange(7) < lengths[:, None, None, None])


def layer(q, k, v, mask):
    return q + jax.nn.dot_product_attention(q, k, v, mask=mask)


def scanned(layer):
    def layers(q, *others):
        return lax.scan(lambda q, _: (layer(q, *others), None), q, length=2)[0]

    return layers


ENCLOSURES = {
    "scan": scanned,
    "checkpoint": jax.checkpoint,
    "jit": jax.jit,
    "cond": lambda fn: lambda *xs: lax.cond(xs[0].sum() > 0, fn, lambda q, *_: q, *xs),
    "all three": lambda fn: scanned(jax.checkpoint(jax.jit(fn), policy=gm.dots_saveable)),
}


@pytest.mark.parametrize("name", ENCLOSURES)
def test_a_mask_that_is_built_outside_the_layers_is_not_materialised(name):
    def fn(q, k, v, lengths):
        return ENCLOSURES[name](layer)(q, k, v, mask_of(lengths))

    found = trained(fn, *inputs(F32, K), LENGTHS).assert_found()
    if name == "all three":
        found.assert_same()


def test_nor_is_one_that_enters_a_while_loop():
    def fn(q, k, v, lengths):
        mask = mask_of(lengths)
        return lax.fori_loop(0, lengths[1], lambda _, q: layer(q, k, v, mask), q)

    Rewritten(fn, *inputs(F32, K), LENGTHS).assert_found().assert_same()


@pytest.mark.parametrize("enclose", [lambda fn: fn, ENCLOSURES["all three"]])
def test_nor_is_one_that_is_built_outside_grad(enclose):
    def step(q, k, v, lengths, bias):
        hidden = jnp.where(mask_of(lengths), 0, -jnp.inf)

        def layer(q, k, v, bias):
            return by_hand(q, k, v, lambda s: s + hidden + bias)

        return gradient(enclose(layer))(q, k, v, bias)

    bias = np.linspace(0, 1, 7, dtype=np.float32)
    Rewritten(step, *inputs(F32), LENGTHS, bias).assert_found().assert_same()


@pytest.mark.parametrize("constant", [np.asarray, jnp.asarray])
def test_nor_is_a_constant_that_enters_a_scan(constant):
    mask = constant(np.tril(np.ones((9, 9), np.float32)))

    def fn(*arrays):
        return scanned(lambda *xs: layer(*xs, jnp.asarray(mask)[:5, :7] != 0))(*arrays)

    found = trained(fn, *inputs(F32, K)).assert_found()
    assert len(found.shapes) == 3


def test_layers_that_share_a_jit_still_share_it():
    def fn(q, k, v, lengths):
        mask, block = mask_of(lengths), jax.jit(layer)
        return block(block(q, k, v, mask), k, v, mask)

    found = Rewritten(fn, *inputs(F32, K), LENGTHS).assert_found()
    first, second = (x.params["jaxpr"] for x in found.equations if x.primitive.name == "jit")
    assert first is second


def attend(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def loss(q, k, v):
    return jnp.sin(attend(q, k, v)).sum()


@pytest.mark.parametrize(
    "transform",
    [
        lambda fn: lambda *xs: jax.vjp(fn, *xs)[1](1.0),
        lambda fn: lambda *xs: jax.linearize(fn, *xs)[1](*xs),
        lambda fn: lambda *xs: jax.vmap(jax.grad(fn))(*(x[:, None] for x in xs)),
        lambda fn: lambda *xs: lax.cond(xs[0].sum() > 0, jax.grad(fn), jax.grad(fn, 0), *xs),
        lambda fn: jax.jit(jax.grad(fn)),
    ],
)
def test_it_is_found_under(transform):
    Rewritten(transform(loss), *inputs(F32, K)).assert_found()


def test_it_is_found_inside_grad():
    Rewritten(attend, *inputs(F32, K), under=gradient).assert_found()


@pytest.mark.slow
def test_a_second_derivative_is_right():
    def penalty(q, k, v):
        return jnp.square(jax.grad(loss)(q, k, v)).sum()

    assert Rewritten(jax.grad(penalty, 1), *inputs(F32, K)).assert_same().attentions


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_jvp3"])
def test_it_is_found_under_a_flag_that_changes_calls(flag):
    if not hasattr(jax.config, flag):
        pytest.skip(f"this JAX has no {flag}")
    before = getattr(jax.config, flag)
    jax.config.update(flag, True)
    try:
        assert trained(jax.checkpoint(lambda *xs: attend(*xs)), *inputs(F32, K)).attentions
    finally:
        jax.config.update(flag, before)


@pytest.mark.parametrize("kind", ["shard_map", "explicit"])
def test_it_is_found_on_a_mesh(kind):
    types = [AxisType.Explicit] * 2
    mesh = jax.make_mesh((2, 2), ("b", "n"), (*types,), devices=jax.devices("cpu")[:4])
    spec = P("b", None, "n")

    def fn(q, k, v, lengths):
        return by_hand(q, k, v, lambda s: jnp.where(mask_of(lengths), s, -1e9))

    if kind == "shard_map":
        fn = jax.shard_map(fn, in_specs=(spec, spec, spec, P("b")), out_specs=spec)
    with jax.set_mesh(mesh):
        arrays = *jax.device_put(inputs(F32), spec), jax.device_put(LENGTHS, P("b"))
        trained(fn, *arrays).assert_found().assert_same()


def test_checkify_still_reports_a_nan():
    def fn(*arrays):
        return by_hand(*arrays, lambda s: jnp.where(jnp.tri(5, 7, -1, bool), s, -jnp.inf))

    q, k, v = inputs(F32)
    checked = functools.partial(checkify.checkify, errors=checkify.nan_checks)
    assert "nan" in jax.jit(checked(gm.accelerate(fn)))(q, k, v)[0].get()


@pytest.mark.parametrize(
    ("mask", "error"),
    [
        (lambda n: jnp.arange(7) // (n - 9) < 1, "division by zero"),
        (lambda n: lax.dynamic_slice_in_dim(causal(9, 7), n, 5), "out-of-bounds"),
    ],
)
@pytest.mark.parametrize("is_outside", [False, True])
def test_checkify_still_reports_an_error_in_the_mask(mask, error, is_outside):
    def step(q, k, v, n):
        made = mask(n) if is_outside else None

        def change(scores):
            return jnp.where(made if is_outside else mask(n), scores, -1e9)

        return gradient(lambda *xs: by_hand(*xs, change))(q, k, v)

    Rewritten(step, *inputs(F32), 9).assert_found()
    checked = checkify.checkify(gm.accelerate(step), checkify.div_checks | checkify.index_checks)
    assert error in jax.jit(lambda *xs: checked(*xs)[0])(*inputs(F32), 9).get()
