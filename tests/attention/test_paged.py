"""`paged_attention` equals attention to each sequence's own keys, whatever else the pages hold."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from tests.attention.checks import (
    H,
    K,
    N,
    assert_close,
    dtype_for,
    in_float64,
    inputs,
    normal,
    plainly,
    run,
    with_gradients,
)
from tests.helpers import F32, spec

SIZE, PAGES = 16, 6
CAPACITY = SIZE * PAGES
LENGTHS = np.int32([CAPACITY, 0, 1, 2 * SIZE, 67])


def paged(key, value, lengths):
    """Pages with NaN in all that is unused, and a table with hostile indices there."""
    batch = len(lengths)
    table = np.random.default_rng(0).permutation(batch * PAGES).astype(np.int32) + 1
    is_used = np.arange(CAPACITY) < lengths[:, None]
    caches = []
    for cache in key, value:
        own = np.where(is_used[..., None, None], cache, np.nan).astype(cache.dtype)
        pages = np.full((K, table.size + 2, SIZE, H), np.nan, cache.dtype)
        pages[:, table] = np.moveaxis(own, 2, 0).reshape(K, -1, SIZE, H)
        caches.append(pages)
    hostile = np.resize(np.int32([-1, 2**31 - 1, -(2**31), 999]), (batch, PAGES))
    return *caches, np.where(is_used[:, ::SIZE], table.reshape(batch, PAGES), hostile)


def expected(query, key, value, lengths, local_window_size=CAPACITY, **keywords):
    ends = jnp.clip(lengths, 0, CAPACITY)[:, None] - query.shape[1] + jnp.arange(query.shape[1])

    def mask_fn(b, h, i, j):
        return (j <= ends[b, i]) & (j >= ends[b, i] - local_window_size)

    out = plainly(query, key, value, mask_fn=mask_fn, **keywords)
    return jnp.where(ends[..., None, None] >= 0, out, 0)


@pytest.mark.parametrize(
    ("queries", "keywords"),
    [
        (1, {}),
        (3, {"local_window_size": 20, "soft_cap": 2.0, "sinks": normal(N)}),
        pytest.param(3, {}, marks=pytest.mark.slow),
        pytest.param(1, {"local_window_size": 0}, marks=pytest.mark.slow),
    ],
    ids=["one token", "three with all keywords", "three", "only its own key"],
)
def test_only_the_tokens_in_use_matter(implementation, queries, keywords):
    lengths = np.int32([*LENGTHS, 2**31 - 1, -(2**31)])
    q, k, v = inputs(dtype_for(implementation), len(lengths), queries, CAPACITY)
    keys, values, table = paged(k, v, lengths)
    attend = functools.partial(gm.paged_attention, implementation=implementation, **keywords)
    found = run(attend, q[:, 0] if queries == 1 else q, keys, values, lengths, table)
    wanted = in_float64(functools.partial(expected, **keywords), q, k, v, lengths)
    assert_close(found, wanted[:, 0] if queries == 1 else wanted)
    assert not found[1].any()


@pytest.mark.slow
def test_indices_in_use_are_clamped(implementation):
    q, k, v = inputs(dtype_for(implementation), 1, 1, 2 * SIZE)
    keys, values = (np.moveaxis(x[0], 1, 0).reshape(K, 2, SIZE, H) for x in (k, v))
    attend = functools.partial(gm.paged_attention, implementation=implementation)
    found = run(attend, q, keys, values, np.int32([2 * SIZE]), np.int32([[-1, 2**30]]))
    assert_close(found, in_float64(plainly, q, k, v))


@pytest.mark.slow
def test_gradients_are_finite_and_leave_the_unused_pages_at_zero(implementation):
    q, k, v = inputs(dtype_for(implementation), len(LENGTHS), 2, CAPACITY)
    keys, values, table = paged(k, v, LENGTHS)

    def attend(*arrays):
        return gm.paged_attention(*arrays, LENGTHS, table, implementation=implementation)

    found = run(with_gradients(attend), q, keys, values)
    out, d_query, *d_caches = in_float64(with_gradients(lambda *x: expected(*x, LENGTHS)), q, k, v)
    assert_close(found, [out, d_query, *map(np.nan_to_num, paged(*d_caches, LENGTHS)[:2])])


GOOD = {
    "query": spec(2, 4, 8),
    "key_pages": spec(2, 5, 16, 8),
    "value_pages": spec(2, 5, 16, 8),
    "lengths": spec(2, dtype=np.int32),
    "page_indices": spec(2, 3, dtype=np.int32),
}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": spec(4, 8)}, r"a query of \[B, N, H\] or \[B, T, N, H\]; got bfloat16\[4, 8\]"),
        ({"key_pages": spec(5, 16, 8)}, r"key_pages of \[K, pages, page size, H\]"),
        ({"key_pages": spec(2, 0, 16, 8)}, "at least one head and one page"),
        ({"value_pages": spec(2, 5, 8, 8)}, "of one shape and dtype"),
        ({"query": spec(2, 4, 8, dtype=F32)}, "one floating-point dtype; got float32"),
        ({"query": spec(2, 4, 16)}, "one head size"),
        ({"query": spec(2, 3, 8)}, "heads to be a multiple"),
        ({"lengths": spec(2, dtype=F32)}, r"lengths of int32\[2\]"),
        ({"page_indices": spec(3, 3, dtype=np.int32)}, r"page_indices of int32\[2, pages"),
    ],
)
def test_a_bad_array_is_named(changes, message):
    with pytest.raises(ValueError, match=f"paged_attention needs .*{message}"):
        jax.eval_shape(gm.paged_attention, **GOOD | changes)


def test_a_negative_window_is_refused():
    with pytest.raises(ValueError, match="a local_window_size of 0 or more; got -1"):
        jax.eval_shape(functools.partial(gm.paged_attention, local_window_size=-1), **GOOD)
