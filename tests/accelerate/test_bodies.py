"""The rewrite reaches into calls, control flow and custom rules, which keep their meaning."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import config

import jax_gpumem as gm
from tests.accelerate.checks import (
    BIAS,
    W,
    X,
    assert_close,
    compare,
    equations,
    gradient,
    layer,
    ours,
    side_by_side,
)

pytestmark = pytest.mark.usefixtures("takes_all")


@pytest.fixture(params=[False, True], ids=["today's JAX", "its next implementations"])
def _in_both_forms(request):
    with contextlib.ExitStack() as stack:
        for setting in config.remat3, config.custom_vjp3, config.custom_jvp3:
            stack.enter_context(setting(request.param))
        yield


def count_lowered(fn):
    return len(gm.explain(fn, X, W))


def two_layers(x, w):
    return layer(layer(x, w), w)


def over_devices(fn):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("rows",))
    return jax.shard_map(fn, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows"))


def scanned(fn):
    return lambda x, w: lax.scan(lambda x, w: (fn(x, w), x), x, jnp.stack([w, w.T]))


def in_a_branch(fn):
    return lambda x, w: lax.cond(x[0, 0] < 9, fn, lambda x, _: x, x, w)


WRAPPERS = {
    "scan": scanned,
    "cond": in_a_branch,
    "remat": jax.checkpoint,
    "shard_map": over_devices,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_body_and_its_gradient_are_rewritten(wrap):
    # It also has constants, which the body gains when the jit is inlined.
    fn = wrap(jax.jit(lambda x, w: layer(x, w) * BIAS))
    found = compare(fn, X, W, under=gradient)
    assert found == {"fused": 2 if wrap is jax.checkpoint else 1, "dot": 2}


def test_both_parts_of_a_while_loop_are_rewritten():
    def fn(x, w):
        def goes_on(state):
            return (state[0] < 3) & ((state[1] @ w).sum() < 1e9)

        return lax.while_loop(goes_on, lambda s: (s[0] + 1, layer(s[1], w)), (0, x))

    assert compare(fn, X, W) == {"dot": 1, "fused": 1}


@pytest.mark.usefixtures("_in_both_forms")
def test_bodies_within_bodies():
    fn = over_devices(jax.jit(in_a_branch(lambda x, w: scanned(jax.checkpoint(layer))(x, w)[0])))
    assert compare(fn, X, W) == {"fused": 1}


def test_a_large_jit_stays_one_function_for_all_its_calls():
    block = jax.jit(two_layers)

    def fn(x, w):
        return block(block(x, w), w)

    first, second = jax.make_jaxpr(gm.accelerate(fn))(X, W).eqns
    assert first.params["jaxpr"] is second.params["jaxpr"]
    assert compare(fn, X, W) == {"fused": 4}


def test_work_is_folded_across_small_jits_but_not_out_of_a_body():
    def across(wrap):
        return gm.accelerate(lambda x, w: jax.jit(jnp.tanh)(wrap(jnp.matmul)(x, w)))

    assert ours(across(jax.jit), X, W) == {"fused": 1}
    assert ours(across(jax.checkpoint), X, W) == {"dot": 1}


def test_the_options_decide_each_time_what_a_body_becomes():
    fn = gm.accelerate(lambda *args: block(*args))
    block = jax.jit(two_layers)
    assert ours(fn, X, W) == {"fused": 2}
    with gm.options(implementation="xla"):
        assert ours(fn, X, W) == {"remark": 2}


# None of these derivatives is the true one, so autodiff of the function would differ.
def with_custom_jvp(symbolic_zeros):
    fn = jax.custom_jvp(layer)

    def rule(primals, tangents):
        return fn(*primals), tangents[0] @ primals[1] * jnp.cos(primals[0] @ primals[1])

    fn.defjvp(rule, symbolic_zeros=symbolic_zeros)
    return fn


def with_custom_vjp(symbolic_zeros):
    fn = jax.custom_vjp(layer)

    def forward(x, w):
        x, w = (x.value, w.value) if symbolic_zeros else (x, w)
        return fn(x, w), w

    fn.defvjp(forward, lambda w, g: (3 * (g @ w), None), symbolic_zeros=symbolic_zeros)
    return fn


@pytest.mark.usefixtures("_in_both_forms")
@pytest.mark.parametrize("symbolic_zeros", [False, True])
@pytest.mark.parametrize(
    ("make", "products"),
    [(with_custom_jvp, 3), (with_custom_vjp, 2)],
    ids=["jvp", "vjp"],
)
def test_a_custom_derivative_is_the_user_s_with_our_products(make, products, symbolic_zeros):
    fn = make(symbolic_zeros)
    compare(fn, X, W, under=gradient)
    assert count_lowered(gradient(gm.accelerate(fn))) == products
    assert ours(gm.accelerate(fn), X, W) == {"fused": 1}


@jax.custom_jvp
def straight_through(x):
    return jnp.sin(x)


# The rules' own values differ from the functions', and have other derivatives.
straight_through.defjvp(lambda primals, tangents: (jnp.cos(*primals), *tangents))


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (2 * x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


@pytest.mark.parametrize("activation", [straight_through, clip_gradient], ids=["jvp", "vjp"])
def test_a_folded_custom_rule_gives_the_values_and_two_orders_of_derivative(activation):
    def fn(x, w):
        return activation(x @ w) * 3

    assert ours(gm.accelerate(fn), X, W) == {"fused": 1}
    found = compare(fn, X, W, under=lambda fn: gradient(gradient(fn)))
    # A custom_vjp has no forward derivative, so under `grad` it runs apart from the product.
    assert ("fused" in found) == (activation is straight_through)


@pytest.mark.usefixtures("_in_both_forms")
@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.dots_saveable])
def test_a_checkpoint_is_rewritten_and_saves_what_it_did(policy):
    fn = jax.checkpoint(layer, policy=policy)
    found = compare(fn, X, W, under=gradient)
    assert count_lowered(gradient(gm.accelerate(fn))) == (3 if policy else 4)
    assert ("fused" in found) == (policy is None)


@pytest.mark.usefixtures("_in_both_forms")
def test_a_mapped_custom_derivative_is_rewritten():
    fn = jax.vmap(with_custom_vjp(False), (0, None))
    assert compare(lambda x, w: fn(x.reshape(2, 4, 16), w), X, W, under=gradient) == {"fused": 2}


@pytest.mark.usefixtures("_in_both_forms")
def test_an_epilogue_may_have_custom_derivatives_and_checkpoints():
    clip, steep = jax.custom_vjp(jnp.sin), jax.custom_jvp(jnp.abs)
    clip.defvjp(lambda x: (jnp.sin(x), None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))
    steep.defjvps(lambda tangent, *_: 3 * tangent)

    for epilogue in clip, steep, jax.checkpoint(jnp.tanh):
        named = functools.partial(gm.fused_matmul, epilogue=epilogue)
        plain = functools.partial(lambda f, x, w: f(x @ w), epilogue)
        assert ours(named, X, W) == {"fused": 1}
        assert_close(*side_by_side(gradient(named), gradient(plain), X, W))
        assert_close(*side_by_side(named, plain, X, W))
    assert compare(lambda x, w: clip(x @ w) * 3, X, W) == {"fused": 1}


def test_the_effects_of_a_folded_rule_happen_once():
    seen = []

    def note(name):
        jax.debug.callback(functools.partial(seen.append, name))

    hook = jax.custom_vjp(jnp.sin)
    hook.defvjp(lambda x: (jnp.sin(x), note("forward")), lambda _, g: (note("backward") or g,))
    fn = gm.accelerate(lambda x, w: hook(x @ w))
    assert ours(fn, X, W) == {"fused": 1}
    jax.jit(gradient(fn))(X, W)
    jax.effects_barrier()
    assert sorted(seen) == ["backward", "forward"]


def test_other_calls_stay_as_they_are():
    own = jax.custom_batching.custom_vmap(layer)
    own.def_vmap(lambda _, __, x, w: (x + 1, True))

    def mapped(fn):
        return jax.vmap(fn, (0, None))

    assert compare(own, X.reshape(2, 4, 16), W, under=mapped) == {}
    assert [x.primitive.name for x in equations(jax.make_jaxpr(gm.accelerate(own))(X, W))] == [
        "custom_vmap_call",
        "dot_general",
        "tanh",
    ]


def test_an_unused_step_does_not_make_a_second_product_of_ours():
    def body(x):
        y = x @ W
        jnp.abs(y).mean()
        return jnp.tanh(y)

    fn = gm.accelerate(lambda x: lax.while_loop(lambda x: x[0, 0] > 9, body, x))
    assert ours(fn, X) == {"fused": 1}
