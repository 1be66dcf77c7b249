"""Masks and biases become formulas, and keep their values in rows that are wholly masked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from tests.accelerate.attention.checks import (
    B,
    N,
    Rewritten,
    S,
    T,
    by_hand,
    causal,
    inputs,
    trained,
)
from tests.accelerate.checks import normal
from tests.helpers import F32

pytestmark = pytest.mark.usefixtures("in_float32")

LEAST = np.finfo(np.float32).min
I, J = np.indices((T, S))  # noqa: E741
# The second sequence is padded on the left, so its first queries see nothing.
IS_REAL = np.arange(S) >= np.array([[0], [2]])
IDS = np.array([[0, 0, 1, 1, 1, 2, 2], [0, 1, 1, 1, 1, 1, 2]], np.int32)


def visible_by(found):
    """The mask that the op was given, as an array."""
    return np.broadcast_to(found.scoring.mask_function.on_arrays(I[:, :1], J[:1]), (T, S))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda s: jnp.where(jnp.triu(jnp.ones((T, S)), 1) == 0, s, -1e9), J <= I),
        (lambda s: jnp.where(jnp.tril(jnp.ones((9, 9)))[2 : 2 + T, :S], s, LEAST), J <= I + 2),
        (lambda s: jnp.where(np.abs(I - J) <= 1, s, -jnp.inf) / 3, np.abs(I - J) <= 1),
        (lambda s: s + (1.0 - causal()) * LEAST, J <= I),
        (lambda s: s - 1e9 * ~causal(), J <= I),
        (lambda s: s + jnp.log(causal().astype(F32)), J <= I),
        (
            lambda s: jnp.where(causal() * 1.0 * (np.array(J > I - 2) * 1.0), s, -9),
            (J <= I) & (J > I - 2),
        ),
        (
            lambda s: jnp.where(jnp.arange(T)[:, None] // 2 == jnp.arange(S) // 2, s, LEAST),
            I // 2 == J // 2,
        ),
    ],
)
def test_a_mask_of_positions_needs_no_operand_and_no_score(change, expected):
    found = Rewritten(lambda *xs: by_hand(*xs, change), *inputs(F32)).assert_found()
    assert found.scoring.score is None
    assert len(found.shapes) == 3
    np.testing.assert_array_equal(visible_by(found), expected)


def padded(is_real):
    return causal() & is_real[:, None, None]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "has_score"),
    [
        (lambda s, real: jnp.where(padded(real), s, LEAST), False),
        (lambda s, real: jnp.where(padded(real), s, -2.0), False),
        (lambda s, real: s + jnp.where(padded(real), 0, LEAST), True),
        (lambda s, real: s + jnp.where(real, 0, -1e9)[:, None, None] + ~causal() * -1e9, True),
        (
            lambda s, real: (
                s + np.where(J <= I, 0, -1e9) + (real.cumsum(1) < 1)[:, None, None] * LEAST
            ),
            True,
        ),
        (lambda s, real: jnp.where(real[:, None, None], jnp.where(causal(), s, -1e9), LEAST), True),
    ],
)
def test_a_row_that_sees_nothing_keeps_its_value_and_its_gradient(change, has_score):
    """A huge bias, unlike a fill, lets a gradient reach the queries and keys of such a row."""

    def fn(q, k, v, real):
        return by_hand(q, k, v, lambda s: change(s, real))

    found = trained(fn, *inputs(F32), IS_REAL).assert_found().assert_same()
    assert found.scoring.mask is not None
    assert (found.scoring.score is not None) == has_score


def test_a_row_that_sees_nothing_is_still_nan_under_minus_infinity():
    def fn(q, k, v, real):
        return by_hand(q, k, v, lambda s: s + jnp.where(padded(real), 0, -jnp.inf))

    scoring = Rewritten(fn, *inputs(F32), IS_REAL).assert_found().assert_same().scoring
    assert (scoring.score, scoring.fill) == (None, -np.inf)


def test_a_row_that_sees_nothing_is_zero_under_softmax_with_where():
    def fn(q, k, v, real):
        return by_hand(q, k, v, softmax=lambda s: jax.nn.softmax(s, where=padded(real)))

    trained(fn, *inputs(F32), IS_REAL).assert_found().assert_same()


def test_a_bias_that_scores_could_outweigh_is_no_mask():
    def fn(q, k, v):
        return by_hand(q, k, v, lambda s: s * 1e4 + jnp.where(causal(), 0, -1e4))

    assert Rewritten(fn, *inputs(F32)).assert_found().scoring.mask is None


def test_positions_in_int64_are_compared_in_int32():
    def fn(q, k, v, lengths):
        i, j = jnp.arange(T)[:, None], jnp.arange(S)
        mask = (abs(i - j) < 3) & (i // 2 >= j // 2) & (j < lengths[:, None, None, None])
        return by_hand(q, k, v, lambda s: jnp.where(mask, s, LEAST))

    with jax.enable_x64():
        Rewritten(fn, *inputs(F32), np.array([2**32 + 1, 2])).assert_found().assert_same()


def test_segment_ids_are_two_vectors():
    def fn(q, k, v, ids):
        same = ids[:, None, :T, None] == ids[:, None, None]
        return by_hand(q, k, v, lambda s: jnp.where(same & causal(), s, LEAST))

    found = Rewritten(fn, *inputs(F32), IDS).assert_found()
    assert sorted(found.shapes[3:]) == [(B, 1, 1, S), (B, 1, T, 1)]


def test_documents_in_a_constant_are_the_ends_of_each_row():
    mask = (IDS[:, :T, None] == IDS[:, None])[:, None]
    found = Rewritten(lambda *xs: by_hand(*xs, lambda s: jnp.where(mask, s, LEAST)), *inputs(F32))
    assert found.assert_found().assert_same().shapes[3:] == [(B, 1, T, 1)] * 2


def test_a_soft_cap_and_learnt_slopes_are_a_function_of_the_score():
    def fn(q, k, v, slopes):
        distances = jnp.arange(S) - jnp.arange(T)[:, None]

        def change(s):
            s = 3 * jnp.tanh(s / 3) + jnp.exp(slopes)[:, None, None] * distances
            return jnp.where(causal(), s, LEAST)

        return by_hand(q, k, v, change)

    found = trained(fn, *inputs(F32), normal(N)).assert_found().assert_same()
    assert found.shapes[3:] == [(1, N, 1, 1)]


def test_any_other_mask_or_bias_is_an_operand_of_its_own_size():
    def fn(q, k, v, bias, mask):
        return jax.nn.dot_product_attention(q, k, v, bias, mask, is_causal=True)

    found = trained(fn, *inputs(F32, 2), normal(1, N, T, S), normal(B, 1, T, S) > 0).assert_same()
    assert found.shapes[3:] == [(1, N, T, S), (B, 1, T, S)]


def test_a_bias_from_the_host_is_read_only_once_it_is_on_the_device():
    def fn(q, k, v, bias):
        offloaded = -jax.device_put(bias, jax.memory.Space.Host)
        return by_hand(q, k, v, lambda s: s + jax.device_put(offloaded, jax.memory.Space.Device))

    (attention,) = Rewritten(fn, *inputs(F32), normal(S)).attentions
    assert attention.invars[3].aval.memory_space == jax.memory.Space.Device


def test_the_mask_of_our_own_op_becomes_a_formula_too():
    def fn(q, k, v, real):
        return gm.dot_product_attention(q, k, v, mask=padded(real), return_residual=True)

    trained(fn, *inputs(F32), IS_REAL).assert_found().assert_same()


def test_but_not_at_the_cost_of_a_custom_derivative():
    doubles_gradient = jax.custom_jvp(jnp.tanh)
    doubles_gradient.defjvps(lambda tangent, *_: 2 * tangent)

    def fn(*arrays):
        score_fn = lambda s, *_: doubles_gradient(s)  # noqa: E731
        return gm.dot_product_attention(*arrays, mask=causal(), score_fn=score_fn)

    trained(fn, *inputs(F32)).assert_same()
