"""What is nearly an attention, or is one that our op cannot stand for."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_gpumem as gm
from jax_gpumem._ops.attention.rewrite import binding
from tests.accelerate.attention.checks import Rewritten, by_hand, causal, inputs, trained
from tests.accelerate.checks import decisions, gradient
from tests.helpers import F32


def returns_weights(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", q, k))
    return jnp.einsum("bnts,bsnh->btnh", weights, v), weights


def kept_in_float32(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", q, k))
    return jnp.einsum("bnts,bsnh->btnh", weights, v, preferred_element_type=F32)


def at_the_highest_precision(q, k, v):
    with jax.default_matmul_precision("highest"):
        return by_hand(q, k, v.astype(F32)).astype(v.dtype)


def with_dropout(*arrays):
    return nn.dot_product_attention(*arrays, dropout_rng=jax.random.key(0), dropout_rate=0.5)


def changing(change):
    return lambda *xs: by_hand(*xs, change)


def weighing(softmax):
    return lambda *xs: by_hand(*xs, softmax=softmax)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (with_dropout, "as by dropout"),
        (weighing(lambda s: jnp.where(causal(), jax.nn.softmax(s), 0)), "as by dropout"),
        (weighing(lambda s: lax.stop_gradient(jax.nn.softmax(s))), "changed after the softmax"),
        (returns_weights, "also returned"),
        (lambda *xs: jax.nn.dot_product_attention(*xs, return_residual=True), "also read by"),
        (changing(lambda s: s - s.mean(-2, keepdims=True)), "also read by"),
        (changing(lambda s: jnp.where(s > 0, s, -1e9)), "pass through gt"),
        (changing(lax.stop_gradient), "pass through stop_gradient"),
        (changing(lambda s: s.astype(jnp.float8_e4m3fn).astype(F32)), "converted to float8"),
        (weighing(lambda s: jnp.exp(s) / jnp.exp(s).sum(-1, keepdims=True)), "can overflow"),
        (kept_in_float32, "kept in float32"),
        (at_the_highest_precision, "forbids rounding"),
        (lambda *xs: by_hand(*(jnp.sin(x.astype(F32)) for x in xs)), "dtype is float32"),
        (lambda q, k, v: by_hand(jnp.sin(q.astype(F32)), k, v), "mix of bfloat16 and float32"),
        (lambda *xs: by_hand(*(x[..., :4] for x in xs)), "head size is 4"),
        (lambda q, k, v: by_hand(q, k, v[..., :4]), "of its values another"),
    ],
)
def test_it_is_left_alone_with_one_reason(fn, reason):
    found = Rewritten(fn, *inputs())
    assert not found.attentions
    assert [reason in x for x in found.reasons] == [True]


def test_explain_gives_the_reason_once_in_a_training_step():
    entries = decisions(gm.accelerate(gradient(with_dropout)), *inputs())
    (entry,) = (x for x in entries if x.op == "dot_product_attention")
    assert (entry.implementation, "dropout" in entry.reason) == ("xla", True)


def test_without_a_gpu_it_stays_as_it_is(monkeypatch):
    monkeypatch.setattr(binding, "card_of", lambda _: None)
    jax.devices("cpu")
    assert "no NVIDIA GPU" in Rewritten(by_hand, *inputs()).reasons[0]


def test_the_options_can_leave_it_to_xla():
    with gm.options(implementation="xla"):
        assert 'name "xla"' in Rewritten(by_hand, *inputs()).reasons[0]


@jax.custom_jvp
def _softmax(scores):
    return jax.nn.softmax(scores)


_softmax.defjvp(lambda primals, tangents: (_softmax(*primals), *tangents))


def with_a_constant_sum(scores):
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights / lax.stop_gradient(weights.sum(-1, keepdims=True))


def with_transposed_sums(scores):
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1)[..., None, :]


@pytest.mark.parametrize(
    "softmax",
    [lambda s: jax.nn.softmax(s, -2), _softmax, with_a_constant_sum, with_transposed_sums],
)
def test_what_is_no_softmax_along_the_keys_is_not_taken_for_one(softmax):
    assert not Rewritten(weighing(softmax), *inputs(keys=5)).attentions


def test_a_softmax_that_is_left_alone_keeps_its_own_rule():
    def fn(q, k, v):
        return jax.nn.logsumexp(by_hand(q, k, v), -1)

    def calls(jaxpr):
        return [x.primitive.name for x in jaxpr.eqns if "call" in x.primitive.name]

    plain, fast = (jax.make_jaxpr(x)(*inputs()) for x in (fn, gm.accelerate(fn)))
    assert calls(fast) == calls(plain)[1:]
    trained(fn, *inputs()).assert_found()
