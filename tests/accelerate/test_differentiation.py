"""The stage before differentiation acts only within `accelerate`, and gives way where it must."""

import concurrent.futures
import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
from jax._src.interpreters import ad

import jax_gpumem as gm
from jax_gpumem import _jax_private
from jax_gpumem._accelerate import differentiation
from tests.accelerate.attention.checks import Rewritten, by_hand, inputs
from tests.accelerate.checks import BIAS, compare, ours, ours_in

ARRAYS = inputs()


@pytest.fixture(autouse=True)
def _for_hopper():
    with gm.options(arch="sm_90a"):
        yield


def loss(q, k, v):
    return by_hand(q, k, v).astype(jnp.float32).sum()


def test_other_threads_and_later_calls_are_not_rewritten():
    step, elsewhere = jax.jit(jax.grad(loss)), []

    def fn(*arrays):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            elsewhere.append(pool.submit(ours, jax.grad(loss), *ARRAYS).result())
        return step(*arrays)

    assert "attention_backward" in ours(gm.accelerate(fn), *ARRAYS)
    assert elsewhere == [{}]
    assert ours(step, *ARRAYS) == {}


def test_a_function_is_traced_once_even_within_another_accelerate():
    calls = []

    def counted(*arrays):
        calls.append(None)
        return gm.accelerate(jax.grad(loss))(*arrays).astype(jnp.float32).sum()

    assert "attention" in ours(gm.accelerate(jax.grad(counted)), *ARRAYS)
    assert len(calls) == 1


def with_a_rule_that_closes_over_a_value(x):
    def inner(y):
        slope = jnp.cos(x)
        scaled = jax.custom_vjp(lambda z: z)
        scaled.defvjp(lambda z: (z, None), lambda _, g: (g * slope,))
        return scaled(y).sum()

    return jax.grad(inner)(x)


def with_a_value_in_a_list(x):
    kept = []
    gradient = jax.grad(lambda y: kept.append(jnp.cos(x)) or jnp.sin(y).sum())(x)
    return gradient + kept[0]


@pytest.mark.parametrize("fn", [with_a_rule_that_closes_over_a_value, with_a_value_in_a_list])
def test_what_leaks_from_the_stage_still_works(fn):
    cached = jax.jit(fn)
    for each in fn, lambda x: cached(x), lambda x: cached(x) + 1:
        compare(each, BIAS)


def test_so_does_a_function_that_needs_the_value_of_its_argument():
    def fn(x):
        with jax.ensure_compile_time_eval():
            slope = jax.grad(lambda y: y * y if y > 0 else -y)(3.0)
        return x * slope

    compare(fn, BIAS)


def test_so_does_a_custom_vjp_that_has_only_its_rules():
    @jax.custom_vjp
    def doubles_gradient(x):
        raise NotImplementedError

    doubles_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))
    compare(jax.grad(lambda x: doubles_gradient(x).sum()), BIAS)


def test_an_error_outside_grad_is_raised_from_the_first_trace():
    errors = [ValueError("second"), ValueError("first")]

    def fn(x):
        raise errors.pop()

    with pytest.raises(ValueError, match="first"):
        gm.accelerate(fn)(BIAS)


def test_a_match_keeps_no_tracer():
    with jax.checking_leaks():
        assert "attention_backward" in ours(gm.accelerate(jax.grad(loss)), *ARRAYS)


def test_an_error_within_grad_is_the_callers_own():
    step = gm.accelerate(jax.grad(lambda x: x.sum() if x[0] > 0 else 0.0))
    with pytest.raises(jax.errors.TracerBoolConversionError) as caught:
        jax.jit(step)(BIAS)
    assert caught.value.__context__ is None


def test_auxiliary_results_may_be_of_any_kind():
    @dataclasses.dataclass
    class Note:
        text: str

    seen = []

    def step(*arrays):
        gradient, note = jax.grad(lambda *xs: (loss(*xs), [Note("a"), "b"]), has_aux=True)(*arrays)
        seen.append(note)
        return gradient

    Rewritten(step, *ARRAYS).assert_found()
    assert seen == [[Note("a"), "b"]]


def unwrapped(monkeypatch):
    monkeypatch.setattr(_jax_private, "wrap_linearize", lambda _: True)
    monkeypatch.setattr(ad, "linearize", getattr(ad.linearize, "__wrapped__", ad.linearize))


def with_other_arguments(monkeypatch):
    original = getattr(ad.linearize, "__wrapped__", ad.linearize)
    monkeypatch.setattr(_jax_private, "wrap_linearize", lambda _: True)

    def changed(function, *args, **kwargs):
        return differentiation._linearize(lambda *_: original(function, *args, **kwargs))

    monkeypatch.setattr(ad, "linearize", changed)


@pytest.mark.parametrize("change_jax", [unwrapped, with_other_arguments])
def test_if_jax_changes_it_warns_once_and_does_the_rest(change_jax, monkeypatch):
    change_jax(monkeypatch)
    fresh = functools.cache(differentiation._install.__wrapped__)
    monkeypatch.setattr(differentiation, "_install", fresh)
    with pytest.warns(UserWarning, match="before it is differentiated") as caught:
        outside, inside = (
            ours_in(jax.make_jaxpr(x)(*ARRAYS))
            for x in (gm.accelerate(jax.grad(loss)), jax.grad(gm.accelerate(loss)))
        )
    assert len(caught) == 1
    assert "attention" not in outside
    assert "attention_backward" in inside
