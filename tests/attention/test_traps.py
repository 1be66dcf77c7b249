"""The corners where other fused attentions differ from JAX, or have gone wrong."""

import functools

import jax
import numpy as np
import pytest

from tests.attention.checks import (
    FILL,
    B,
    K,
    N,
    S,
    T,
    assert_close,
    check,
    dtype_for,
    in_float64,
    inputs,
    normal,
    ours,
    plainly,
    run,
    with_gradients,
)
from tests.helpers import BF16, assert_same

JAX = jax.nn.dot_product_attention


def using(**keywords):
    return lambda attend, *arrays: attend(*arrays, **keywords)


def mean_of(value):
    return np.float64(value).mean(-3).repeat(N // K, -2)


@pytest.mark.parametrize(
    "keywords",
    [
        pytest.param({"mask": np.arange(B).reshape(B, 1, 1, 1) > 0}, marks=pytest.mark.slow),
        {"key_value_seq_lengths": np.int32([0, S])},
        pytest.param(
            {"key_value_seq_lengths": np.int32([-(2**31), 2**31 - 1])}, marks=pytest.mark.slow
        ),
    ],
    ids=["mask", "length", "hostile lengths"],
)
def test_a_wholly_masked_row_is_the_mean_of_all_values(implementation, keywords):
    arrays = inputs(dtype_for(implementation))
    out, d_query, d_key, d_value = check(
        using(is_causal=True, **keywords), JAX, implementation, *arrays
    )
    assert_close(out[0, 0], mean_of(arrays[2][0]))
    assert not d_query[0].any()
    assert not d_key[0].any()
    assert d_value[0, -1].any()


@pytest.mark.slow
def test_a_row_past_its_length_is_zero_and_has_no_gradient(implementation):
    """That holds even where its bias would make it NaN."""
    bias = np.where(np.arange(T)[:, None] < 41, 0, -np.inf).astype(np.float32)
    use = using(bias=bias, query_seq_lengths=np.int32([41, 0]))
    out, d_query, *_ = check(use, JAX, implementation, *inputs(dtype_for(implementation)))
    for rows in out[0, 41:], out[1], d_query[0, 41:], d_query[1]:
        assert not rows.any()


def biased_row(value):
    return np.where(np.arange(T)[:, None] == 5, value, 0).astype(np.float32) + np.zeros(S, "f")


@pytest.mark.slow
def test_a_row_biased_by_minus_infinity_is_nan(implementation):
    use = using(bias=biased_row(-np.inf), return_residual=True)
    arrays = inputs(dtype_for(implementation))
    out, logs = run(functools.partial(use, ours(implementation)), *arrays)
    assert np.isnan(out[:, 5]).all()
    assert (logs[:, 5] == -np.inf).all()
    assert_close((out, logs), in_float64(functools.partial(use, JAX), *arrays))


@pytest.mark.slow
@pytest.mark.parametrize("huge", [-1e9, np.finfo(np.float32).min])
def test_a_row_with_a_huge_bias_is_the_mean_but_has_gradients(implementation, huge):
    """The second overflows when it is multiplied by log2(e)."""
    arrays = inputs(dtype_for(implementation))
    out, d_query, *_ = check(using(bias=biased_row(huge)), JAX, implementation, *arrays)
    assert_close(out[:, 5], mean_of(arrays[2]))
    assert d_query[:, 5].any()


@pytest.mark.slow
def test_a_causal_mask_starts_at_the_top_left(implementation):
    q, k, v = inputs(dtype_for(implementation), t=1)
    out = run(functools.partial(ours(implementation), is_causal=True), q, k, v)
    assert_same(out, v[:, :1].repeat(N // K, 2))


@pytest.mark.slow
def test_nan_in_a_masked_value_reaches_the_result_unless_its_block_is_skipped(implementation):
    q, k, v = inputs(dtype_for(implementation))
    v[0, 3, 0, 0] = np.nan
    use = using(mask=np.arange(S) != 3)
    out = run(functools.partial(use, ours(implementation)), q, k, v)
    assert np.isnan(out[0, :, : N // K, 0]).all()
    assert_close(out, in_float64(functools.partial(use, JAX), q, k, v))


@pytest.mark.slow
def test_the_residual_of_an_empty_row_is_the_fill(implementation):
    lengths = {"key_value_seq_lengths": np.int32([0, S]), "query_seq_lengths": np.int32([T, 9])}
    arrays = inputs(dtype_for(implementation))
    _, logs = run(functools.partial(ours(implementation), return_residual=True, **lengths), *arrays)
    for rows in logs[0], logs[1, 9:]:
        assert_same(rows, np.full(rows.shape, FILL).astype(rows.dtype))
    assert (abs(logs[1, :9]) < 10).all()


@pytest.mark.slow
@pytest.mark.parametrize("length", [64, 192])
def test_very_low_scores_make_no_nan_of_the_padding(implementation, length):
    """A padded key's score of 0 would overflow, beside a log-sum-exp under -89."""
    q, k, v = inputs(dtype_for(implementation), b=1, t=length, s=length)
    q[..., 0], k[..., 0] = 32, -16
    out, *gradients = run(
        with_gradients(functools.partial(ours(implementation), is_causal=True)), q, k, v
    )
    expected = in_float64(with_gradients(functools.partial(JAX, is_causal=True)), q, k, v)
    # The first feature of the queries' gradient is a sum of large terms that cancel.
    assert np.isfinite(gradients[0]).all()
    assert_close([out, *gradients[1:]], [expected[0], *expected[2:]])


@pytest.mark.slow
def test_a_float32_bias_of_bfloat16_attention_has_a_gradient_for_each_sequence(implementation):
    arrays = *inputs(BF16, b=2, t=128, s=128, k=N, h=32), normal(2, N, 128, 128)
    check(using(), JAX, implementation, *arrays)


@pytest.mark.slow
def test_a_mask_function_holds_beside_the_other_masks(implementation):
    def with_window(attend, *arrays, **keywords):
        return attend(*arrays, is_causal=True, mask_fn=lambda b, h, i, j: j % 3 != 1, **keywords)

    def theirs(*arrays, is_causal, mask_fn, local_window_size):
        both = lambda b, h, i, j: mask_fn(b, h, i, j) & (i - j <= local_window_size)  # noqa: E731
        return plainly(*arrays, is_causal=is_causal, mask_fn=both)

    use = functools.partial(with_window, local_window_size=11)
    check(use, theirs, implementation, *inputs(dtype_for(implementation)))


@pytest.mark.gpu
def test_packed_sequences_do_not_see_what_memory_held_before():
    ids = np.int32([[0] * 200 + [1] * 184])
    arrays = inputs(BF16, b=1, t=384, s=384, h=64)
    stale = [jax.device_put(np.full_like(x, np.nan)) for x in (arrays[0], *arrays)]
    attend = with_gradients(functools.partial(ours("cuda"), segment_ids=ids))
    into = jax.jit(lambda _, *arrays: attend(*arrays), donate_argnums=0, keep_unused=True)
    expected = in_float64(with_gradients(functools.partial(plainly, segment_ids=ids)), *arrays)
    assert_close(into(stale, *arrays), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["cuda", None])
@pytest.mark.parametrize("window", [None, (300, 0)])
def test_every_run_gives_the_same_bits(implementation, window):
    """A small batch would pass by luck."""
    attend = functools.partial(ours(implementation), is_causal=True, local_window_size=window)
    arrays = jax.device_put(inputs(BF16, b=24, t=1024, s=1024, n=8, k=2, h=64))
    function = jax.jit(with_gradients(attend))
    first = function(*arrays)
    for _ in range(5):
        assert all((x == y).all() for x, y in zip(function(*arrays), first, strict=True))
