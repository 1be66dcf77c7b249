"""Weights whose rows TMA cannot address are read in place, where few rows use them."""

import functools

import jax
import pytest

import jax_gpumem as gm
from tests.gemm.test_values import NN, check, mma_sync
from tests.helpers import BF16, F16, F32, assert_same, integers, needs_cuda_tools, spec
from tests.test_compiled_programs import assert_only_launches, compiled

pytestmark = needs_cuda_tools


@pytest.mark.parametrize(
    "shift", [1, *(pytest.param(x, marks=pytest.mark.slow) for x in range(2, 8))]
)
def test_each_row_is_read_at_its_own_shift(place, simulated_kernels, shift):
    check(place, NN, (9, 128 + shift, 136), mma_sync(16, 64))
    assert place != "simulated" or simulated_kernels[0].endswith("_unaligned")


# Sizes are M, N, K and the batch.
CASES = {
    "matrices that start anywhere": ("bmk,bkn->bmn", (20, 67, 75, 3), mma_sync(32, 128), F16),
    "parts of K": (NN, (70, 259, 331), mma_sync(128, 128, split_k=3, stages=2), BF16, F32),
    "rows shorter than a copy": ("km,kn->mn", (24, 3, 70), mma_sync(64, 256, eviction_hint=True)),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_element(place, case):
    check(place, *case)


def test_no_neighbouring_row_reaches_the_result(place):
    """A copy brings the end of the row before, which belongs to other columns."""
    x, w, bias = integers((3, 72), BF16), integers((72, 131), BF16, 1), integers((131,), BF16, 2)
    w[:, -1] = float("nan")
    found = jax.jit(lambda x, w: gm.fused_matmul(x, w, lambda y: y + bias))(x, w)
    assert_same(found, (x.astype(F32) @ w.astype(F32) + bias.astype(F32)).astype(BF16))


def test_the_default_copies_no_vocabulary_in_decoding():
    assert_only_launches(compiled(gm.matmul, spec(8, 768), spec(768, 50257)), 1)


@pytest.mark.parametrize(
    ("rows", "columns", "config", "note"),
    [
        (4096, 50257, None, "is copied to pad it"),
        (8, 50257, mma_sync(128, 128, stages=7), "is copied to pad it"),
        (8, 1001, None, "XLA is as fast unless they are large"),
        (64, 30522, None, "XLA reads those of even length as fast"),
    ],
    ids=["many rows", "no room", "few weights", "an even length"],
)
def test_where_they_are_not_read_in_place(rows, columns, config, note):
    with gm.options(arch="sm_90a"):
        product = functools.partial(gm.matmul, config=config)
        (entry,) = gm.explain(product, spec(rows, 4096), spec(4096, columns))
    assert note in entry.reason


def test_a_batch_that_shares_the_weights_counts_as_rows():
    with gm.options(arch="sm_90a"):
        (entry,) = gm.explain(jax.vmap(gm.matmul, (1, None)), spec(64, 64, 768), spec(768, 50257))
    assert (entry.implementation, entry.config.mma_sync) == ("cuda", False)
