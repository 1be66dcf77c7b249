"""segment_sum and scatter_reduce."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from tests.helpers import BF16, F16, F32, assert_same, integers, into_poison, on_cpu
from tests.movement.data import assert_same_bits, indices_around, random_bits, reduced_at
from tests.simulator.in_jax import HAS_NO_GPU

pytestmark = pytest.mark.slow


def summed(rows, ids, size):
    return reduced_at(np.zeros((size, *rows.shape[1:]), rows.dtype), ids, rows, "add", False)


@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        *((BF16, width) for width in (24, 7)),
        (F16, 4),
        *((F32, width) for width in (132, 1)),
        (np.float64, 6),
        (np.complex64, 3),
        (np.int8, 16),
        (np.uint16, 3),
        (np.int64, 1),
    ],
)
def test_segment_sum_of_any_dtype(implementation, x64, dtype, width):
    rows, ids = integers((1500, width), dtype, bound=30), indices_around(13, 1500)
    assert_same(gm.segment_sum(rows, ids, 13, implementation=implementation), summed(rows, ids, 13))


def test_empty_segments_of_wide_rows_are_cleared_by_the_kernel(cuda):
    rows, ids = integers((40, 256), BF16), indices_around(90, 40)
    found = into_poison(lambda *xs: gm.segment_sum(*xs, 90, implementation=cuda), rows, ids)
    assert_same(found, summed(rows, ids, 90))


def spreads():
    """Ids and the number of segments. Ranges start and end at, and beside, each kind of node."""
    lengths = [1, 31, 32, 33, 0, 63, 64, 1024, 1023, 2049, 0, 33_000, 5, 32_768]
    by_length = np.repeat(np.arange(len(lengths)), lengths)
    rng = np.random.default_rng(0)
    return {
        "sorted": (by_length, len(lengths) + 2),
        "shuffled": (rng.permutation(by_length), len(lengths)),
        "all equal": (np.full(32_768, 2), 4),
        "all dropped": (np.repeat([-1, 9], 1100), 9),
        "one row": (np.array([0]), 1),
        "fewer rows than a node": (np.arange(31) % 3, 3),
        "more segments than rows": (np.r_[rng.integers(-9, 5009, 300), [77] * 70], 5000),
        "the last 16-bit key": (np.array([65_534, 65_535, 0]), 65_535),
        "keys past 16 bits": (np.array([65_535, 65_536, 0, 65_535]), 65_536),
    }


@pytest.mark.parametrize("spread", spreads())
def test_any_spread_of_indices(cuda, spread):
    ids, size = spreads()[spread]
    rows = integers((len(ids), 8), F32)
    assert_same(gm.segment_sum(rows, ids, size, implementation=cuda), summed(rows, ids, size))
    table = integers((size, 8), F32, seed=1)
    for op in ("add", "max") if len(ids) < 5000 else ("max",):
        result = gm.scatter_reduce(table, ids, rows, op, implementation=cuda)
        assert_same(result, reduced_at(table, ids, rows, op))


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_sixteen_bit_sums_accumulate_in_float32(implementation, dtype):
    ones, ids = np.ones((40_960, 8 if HAS_NO_GPU else 128), dtype), np.full(40_960, 7)
    zeros = np.zeros((399, ones.shape[1]), dtype)
    expected = zeros.copy()
    expected[7] = 40_960
    _, pull_back = jax.vjp(lambda x: gm.take(x, ids, 0, implementation=implementation), zeros)
    assert_same(gm.segment_sum(ones, ids, 399, implementation=implementation), expected)
    assert_same(gm.scatter_reduce(zeros, ids, ones, "add", implementation=implementation), expected)
    assert_same(pull_back(jnp.asarray(ones))[0], expected)


def test_segment_sum_is_accurate_and_repeats_its_bits(cuda):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(20_000, 4 if HAS_NO_GPU else 64)).astype(F32)
    ids = rng.zipf(1.5, 20_000) % 50
    first, *others = (gm.segment_sum(rows, ids, 50, implementation=cuda) for _ in range(4))
    for other in others:
        assert_same_bits(other, first)
    exact = summed(rows.astype(np.float64), ids, 50)
    one_by_one = on_cpu(lambda rows, ids: jax.ops.segment_sum(rows, ids, 50), rows, ids)
    assert np.abs(np.asarray(first) - exact).max() <= np.abs(one_by_one - exact).max()


@pytest.mark.parametrize(
    "keywords",
    [
        {"num_segments": None},
        {"num_segments": 0},
        {"mode": "clip"},
        {"mode": jax.lax.GatherScatterMode.FILL_OR_DROP},
        {"bucket_size": 7},
        {"bucket_size": 100},
    ],
    ids=str,
)
def test_segment_sum_takes_jax_s_arguments(implementation, keywords):
    rows, ids = integers((40, 2, 4), F32), np.random.default_rng(0).integers(-2, 8, 40)
    keywords = {"num_segments": 6} | keywords
    assert_same(
        gm.segment_sum(rows, ids, **keywords, implementation=implementation),
        jax.ops.segment_sum(rows, ids, **keywords),
    )


def test_a_broken_promise_does_the_kernels_no_harm(cuda):
    rows, ids = integers((200, 8), F32), indices_around(5, 200)
    result = gm.segment_sum(rows, ids, 5, True, True, mode="promise_in_bounds", implementation=cuda)
    assert_same(result, summed(rows, ids, 5))


# A width of 16 bytes or a multiple takes bulk reductions, where the dtype has them.
@pytest.mark.parametrize(
    ("op", "dtype", "width"),
    [
        ("add", F32, 260),
        ("add", F32, 3),
        ("add", np.float64, 2),
        ("add", np.complex64, 2),
        ("add", np.int32, 4),
        ("add", np.int64, 66),
        ("add", np.int8, 16),
        ("add", BF16, 8),
        ("min", np.int32, 8),
        ("min", np.int64, 2),
        ("min", np.int8, 16),
        ("min", F16, 8),
        ("min", np.bool_, 3),
        ("max", np.uint32, 4),
        ("max", np.uint64, 2),
        ("max", np.uint16, 5),
        ("max", np.float64, 2),
        ("and", np.uint8, 32),
        ("and", np.int64, 1),
        ("or", np.bool_, 16),
        ("or", np.int16, 3),
        ("xor", np.int64, 4),
        ("xor", np.bool_, 1),
    ],
)
def test_scatter_reduce(implementation, x64, op, dtype, width):
    make = random_bits if np.dtype(dtype).kind in "biu" else integers
    table, rows = make((41, width), dtype), make((3, 50, width), dtype, seed=1)
    indices = indices_around(41, (3, 50))
    given = jnp.asarray(table)
    result = gm.scatter_reduce(given, indices, rows, op, implementation=implementation)
    assert_same_bits(result, reduced_at(table, indices, rows, op))
    assert_same_bits(given, table)


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64])
@pytest.mark.parametrize("op", ["add", "min"])
def test_no_index_wraps_into_range_whatever_its_dtype(implementation, x64, dtype, op):
    table, rows = integers((300, 8), F32), integers((99, 8), F32, seed=1)
    indices = indices_around(300, 99, dtype)
    if indices.itemsize == 8:
        indices[2] = 2**32 + 1
    result = gm.scatter_reduce(table, indices, rows, op, implementation=implementation)
    assert_same(result, reduced_at(table, indices, rows, op))


@pytest.mark.parametrize("op", ["add", "min", "max"])
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_nan_and_infinity_stay_in_their_own_rows(implementation, op, dtype):
    table, rows = integers((4, 8), dtype), integers((200, 8), dtype, seed=1)
    indices = np.arange(200) % 3
    rows[[0, 100, 199], [0, 1, 2]], rows[[5, 8], 3] = np.nan, [np.inf, -np.inf]
    table[0, 4], table[3] = np.nan, -0.0
    result = gm.scatter_reduce(table, indices, rows, op, implementation=implementation)
    assert_same(result, reduced_at(table, indices, rows, op))
    assert_same_bits(np.asarray(result)[3], table[3])


@pytest.mark.parametrize(
    ("table", "indices", "updates"),
    [((5, 4), (), ()), ((5, 4), (3,), (4,)), ((5,), (2, 3), (3,)), ((5, 4), (0,), (0, 4))],
)
def test_updates_broadcast(implementation, table, indices, updates):
    args = integers(table, F32), indices_around(3, indices), integers(updates, F16, seed=1)
    assert_same(
        gm.scatter_reduce(*args, "add", implementation=implementation),
        on_cpu(lambda x, i, u: x.at[i].add(u), *args),
    )


def test_updates_keep_their_range_and_precision(implementation):
    scatter = functools.partial(gm.scatter_reduce, implementation=implementation)
    assert scatter(np.ones(4, np.uint32), 2, 2**31, "or").tolist() == [1, 1, 2**31 + 1, 1]
    with pytest.warns(FutureWarning, match="cannot safely cast"):
        sums = scatter(np.zeros(1, BF16), np.zeros(1000, int), np.full(1000, 1.003, F32), "add")
    assert_same(sums, np.array([1004], BF16))


@pytest.mark.gpu
def test_replays_of_a_cuda_graph_see_new_indices():
    add = functools.partial(gm.scatter_reduce, op="add", implementation="cuda")

    @jax.jit
    def chain(table, ids, rows):
        for _ in range(8):
            table = add(table, ids, rows) + gm.segment_sum(rows, ids, 50, implementation="cuda")
        return table

    for seed in range(3):
        rows, ids = (
            integers((3000, 64), F32, seed),
            np.random.default_rng(seed).integers(0, 50, 3000),
        )
        assert_same(chain(np.zeros((50, 64), F32), ids, rows), 16 * summed(rows, ids, 50))
