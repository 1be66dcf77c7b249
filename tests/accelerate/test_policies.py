"""What `jax.checkpoint` saves of our products."""

import jax
import jax.numpy as jnp
import pytest
from jax import checkpoint_policies as policies
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jax_gpumem as gm
from tests.accelerate.checks import W, X, compare, gradient, layer, ours
from tests.helpers import spec

pytestmark = pytest.mark.usefixtures("takes_all")

MATRICES = spec(8, 128), spec(128, 256)
RAGGED = spec(8, 128), spec(3, 128, 256)
SIZES, NHWC = jnp.array([3, 0, 5]), ("NHWC", "HWIO", "NHWC")


def saved(fn, policy, *args, wrap=lambda fn: fn):
    """The shapes of the floats that the backward pass keeps, other than the arguments."""
    function = wrap(jax.checkpoint(fn, policy=policy))
    jaxpr = jax.make_jaxpr(lambda *args: jax.vjp(function, *args)[1])(*args)
    kept = (x.aval for x in jaxpr.outvars if all(x is not y for y in jaxpr.invars))
    return sorted(x.shape for x in kept if jnp.issubdtype(x.dtype, jnp.floating))


OWN_OPS = {
    "matmul": (gm.matmul, *MATRICES),
    "einsum": (lambda x, w: gm.einsum("mk,kn->mn", x, w), *MATRICES),
    "fused_matmul": (lambda x, w: gm.fused_matmul(x, w, lambda y: y + 1), *MATRICES),
    "ragged_dot": (lambda x, w: gm.ragged_dot(x, w, SIZES), *RAGGED),
    "fp8_dot_general": (lambda *xs: gm.fp8_dot_general(*xs, (((1,), (0,)), ((), ()))), *MATRICES),
    "convolution": (
        lambda x, w: gm.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NHWC),
        *(spec(1, 4, 4, 16), spec(3, 3, 16, 8)),
    ),
}


@pytest.mark.parametrize("name", OWN_OPS)
def test_our_policy_saves_our_ops_where_jax_s_does_not(name):
    op, *args = OWN_OPS[name]

    def fn(*args):
        return jnp.sin(op(*args))

    assert saved(fn, gm.dots_saveable, *args) == [jax.eval_shape(op, *args).shape]
    assert saved(fn, policies.dots_saveable, *args) == []


def test_a_policy_sees_the_batch_axes_of_our_product():
    def fn(x, w):
        return jnp.sin(gm.einsum("bmk,bkn->bmn", x, w)), jnp.sin(gm.matmul(x[0], w[0]))

    policy = gm.checkpoint_policy(policies.dots_with_no_batch_dims_saveable)
    assert saved(fn, policy, spec(2, 8, 16), spec(2, 16, 32)) == [(8, 32)]


def block(x, w, v, experts):
    hidden = checkpoint_name(jax.nn.silu(x @ w + 1) * (x @ v), "hidden")
    scores = jnp.einsum("bi,bj->bij", hidden, hidden)
    return jnp.sin(scores), jnp.sin(lax.ragged_dot(hidden, experts, SIZES))


@pytest.mark.parametrize(
    "policy",
    [
        None,
        policies.dots_saveable,
        policies.dots_with_no_batch_dims_saveable,
        policies.save_only_these_names("hidden"),
        gm.dots_saveable,
    ],
    ids=["none", "dots", "no batch", "names", "ours"],
)
def test_accelerate_saves_what_the_plain_function_does(policy):
    args = spec(8, 16), spec(16, 32), spec(16, 32), spec(3, 32, 24)
    expected = saved(block, policy, *args)
    assert bool(expected) == (policy is not None)
    assert saved(block, policy, *args, wrap=gm.accelerate) == expected
    found = ours(gm.accelerate(jax.checkpoint(block, policy=policy)), *args)
    assert found in ({"dot": 3, "ragged_dot": 1}, {"gate": 1, "fused": 2})


def test_a_saved_product_is_not_computed_again():
    fn = jax.checkpoint(layer, policy=policies.dots_saveable)
    assert compare(fn, X, W, under=gradient) == {"dot": 3}
    assert ours(gradient(gm.accelerate(jax.checkpoint(layer))), X, W) == {"fused": 2, "dot": 2}
    outside = jax.checkpoint(gm.accelerate(layer), policy=gm.dots_saveable)
    assert ours(gradient(outside), X, W) == {"fused": 1, "dot": 2}


def test_a_product_can_be_offloaded():
    policy = policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    fn = gradient(gm.accelerate(jax.checkpoint(layer, policy=policy)))
    assert ours(fn, X, W) == {"dot": 3}
    assert "f32<host>[8,16]" in str(jax.make_jaxpr(fn)(X, W))


def test_equal_policies_are_equal_so_that_jax_s_caches_hit():
    assert gm.checkpoint_policy(policies.dots_saveable) == gm.dots_saveable
    assert gm.checkpoint_policy(gm.dots_saveable) is gm.dots_saveable


def test_what_is_no_policy_is_refused():
    with pytest.raises(TypeError, match="policy must be a function; got str"):
        gm.checkpoint_policy("dots")
