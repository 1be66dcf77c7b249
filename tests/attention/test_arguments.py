"""Errors, and what becomes of the arguments before the primitive is bound."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem._ops.attention.bands import Band, band_of_array
from jax_gpumem._ops.attention.primitive import attention_p
from jax_gpumem._ops.attention.scoring import Scoring
from tests.helpers import F32, spec

GOOD = {"query": spec(2, 5, 4, 8), "key": spec(2, 7, 2, 8), "value": spec(2, 7, 2, 8)}


def traced(**keywords):
    """The shapes of the primitive's operands, and its scoring."""
    jaxpr = jax.make_jaxpr(functools.partial(gm.dot_product_attention, **keywords))(**GOOD)
    (equation,) = (x for x in jaxpr.eqns if x.primitive is attention_p)
    return [x.aval.shape for x in equation.invars[3:]], equation.params["scoring"]


@pytest.mark.parametrize(
    "changes",
    [
        {"value": spec(2, 6, 2, 8)},
        {"query": spec(2, 5, 4, 8, dtype=F32)},
        {"query": spec(2, 5, 3, 8)},
        {"query": spec(1, 2, 5, 4, 8)},
        {"mask": spec(5, 7)},
        {"mask": spec(5, 6, dtype=bool)},
        {"bias": spec(3, 1, 5, 7)},
        {"query_seq_lengths": spec(3, dtype=np.int32)},
        {"key_value_seq_lengths": spec(2, dtype=np.int16)},
    ],
    ids=str,
)
def test_a_bad_array_gets_the_error_of_jax(changes):
    with pytest.raises((TypeError, ValueError)) as theirs:
        jax.eval_shape(jax.nn.dot_product_attention, **GOOD | changes)
    with pytest.raises(theirs.type, match=re.escape(str(theirs.value))):
        jax.eval_shape(gm.dot_product_attention, **GOOD | changes)


def noisy(score, *_):
    jax.debug.print("{}", score)
    return score


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"bias": np.ones((3, 5, 7))}, ValueError, r"bias to broadcast to .*\(2, 4, 5, 7\)"),
        ({"bias": "causal"}, TypeError, "an array for bias; got str"),
        ({"scale": np.ones(2)}, TypeError, "one real number for scale"),
        ({"soft_cap": 0}, ValueError, "a positive, finite soft_cap"),
        (
            {"local_window_size": (1, None)},
            TypeError,
            "one integer for each side of local_window_size",
        ),
        ({"local_window_size": (1, 2, 3)}, ValueError, "one or two sizes"),
        ({"sinks": np.ones(2)}, ValueError, r"sinks to broadcast to \[batch, heads\]"),
        ({"sinks": True}, TypeError, "real numbers for sinks"),
        ({"segment_ids": np.ones((2, 5), int)}, ValueError, r"\(2, 7\) for the keys; got \(2, 5\)"),
        ({"segment_ids": np.ones((2, 5))}, TypeError, "integers for segment_ids"),
        ({"segment_ids": (1, 2, 3)}, ValueError, "one array or a pair"),
        ({"mask_fn": 3}, TypeError, "mask_fn must be a function"),
        ({"mask_fn": lambda b, h, i, j: i - j}, TypeError, "mask_fn must return one bool"),
        ({"score_fn": lambda *_: None}, TypeError, "one real number; got NoneType"),
        (
            {"score_fn": lambda x, *_: x * jnp.ones(2)},
            TypeError,
            r"one real number; got float32\[2",
        ),
        ({"score_fn": noisy}, ValueError, "no side effects"),
        (
            {"score_fn": lambda x, *_: jnp.asarray(np.ones(3))[x.astype(int)]},
            ValueError,
            r"combines the score with an array of shape \(3,\)",
        ),
        ({"implementation": "flash"}, ValueError, '"cuda", "cudnn", "xla" or None; got .flash'),
        ({"implementation": "pallas"}, gm.UnsupportedError, "no Pallas kernel for attention"),
    ],
)
def test_a_bad_keyword_is_named(keywords, error, message):
    with pytest.raises(error, match=message):
        traced(**keywords)


def test_only_attention_takes_cudnn():
    with pytest.raises(ValueError, match="got 'cudnn'"):
        gm.matmul(np.ones((2, 2)), np.ones((2, 2)), implementation="cudnn")


def test_what_is_hoisted_has_only_the_axes_that_it_depends_on():
    ids, slopes = jnp.asarray(np.zeros((2, 7), np.int32)), jnp.asarray(np.ones(4, F32))
    shapes, scoring = traced(
        score_fn=lambda x, b, h, i, j: x + jnp.exp2(-slopes[h]) * jnp.abs(j - i) / jnp.sqrt(2.0),
        mask_fn=lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (j // 2 <= i // 2 + b),
    )
    assert sorted(shapes) == [(1, 4, 1, 1), (2, 1, 1, 1), (2, 1, 1, 7), (2, 1, 5, 1)]
    assert "exp2" not in str(scoring.score)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_a_constant_band_needs_no_array(convert):
    assert traced(mask=convert(np.tri(5, 7, dtype=bool)))[0] == []
    assert traced(mask=convert(np.eye(5, 7, dtype=bool)[::-1]))[0] == [(1, 1, 5, 7)]


def test_only_a_band_is_taken_for_one():
    band = np.tri(5, 7, 3, bool) & ~np.tri(5, 7, -2, bool)
    assert band_of_array(band) == Band(-1, 3)
    assert band_of_array(np.ones((5, 7), bool)) == Band()
    holed = band.copy()
    holed[2, 3] = False
    for mask in holed, np.stack([band, holed]), ~band, band & False:
        assert band_of_array(mask) is None


def test_scorings_are_equal_exactly_if_they_take_the_same_steps():
    def scoring(cap=2.0, slope=1.0, side=3, **keywords):
        @jax.custom_jvp
        def identity(x):
            return x

        identity.defjvps(lambda g, *_: g * slope)
        keywords |= {"soft_cap": cap, "local_window_size": side}
        return traced(score_fn=lambda x, *_: identity(x), **keywords)[1]

    first, again = scoring(), scoring()
    assert (first, hash(first), repr(first)) == (again, hash(again), repr(again))
    others = scoring(cap=2.000001), scoring(slope=2.0), scoring(side=4), scoring(scale=0.5)
    assert len({first, *others}) == 5


def test_a_scoring_refuses_to_hide_a_traced_value():
    with pytest.raises(TypeError, match="as operands"):
        jax.eval_shape(lambda x: Scoring.trace(1, score=lambda y, i, j: x * y), 1.0)
