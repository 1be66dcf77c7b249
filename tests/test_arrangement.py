"""Any contraction becomes a stack of matrices that obeys TMA's rules and has the right product."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings

from jax_gpumem._card import HOPPER, Card
from jax_gpumem._core.contraction import Contraction
from jax_gpumem._gemm import config_rules, planner, product
from jax_gpumem._gemm.arrangement import MAX_BATCH_RANK, arrange
from tests.helpers import BF16, F32, assert_same, exact_einsum, integers, on_cpu
from tests.strategies import contractions


def arranged(contraction, sizes, dtype=BF16):
    return arrange(contraction, sizes, np.dtype(dtype), np.dtype(F32))


def kernel_in_numpy(problem, *operands):
    """Reads the buffers as the kernel does: beyond an edge lie zeros."""
    runs = [problem.m, problem.n, problem.k, *problem.batch]
    stacks = problem.a, problem.b, problem.c
    a, b, c = ("".join("mnkxyz"[runs.index(run)] for run in stack.runs) for stack in stacks)
    result = jax.ShapeDtypeStruct(problem.c.shape, problem.c.dtype)
    arrays = [*operands, result]
    extents = dict.fromkeys(a + b + c, 0)
    for letters, array in zip((a, b, c), arrays, strict=True):
        for letter, size in zip(letters, array.shape, strict=True):
            extents[letter] = max(extents[letter], size)

    def run(*operands):
        extended = [
            np.pad(
                x, [(0, extents[letter] - n) for letter, n in zip(letters, x.shape, strict=True)]
            )
            for letters, x in zip((a, b), map(np.asarray, operands), strict=True)
        ]
        full = exact_einsum(f"{a},{b}->{c}", *extended)
        return full[tuple(map(slice, result.shape))].astype(result.dtype)

    return jax.pure_callback(run, result, *operands)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, F32])
@settings(max_examples=100)
@given(contractions(sizes=(1, 2, 3, 8)))
def test_product_is_right(dtype, drawn):
    contraction, sizes = drawn
    lhs = integers([sizes[x] for x in contraction.lhs], dtype, seed=1)
    rhs = integers([sizes[x] for x in contraction.rhs], dtype, seed=2)
    problem = arranged(contraction, sizes, dtype)
    shape = [sizes[x] for x in contraction.out]

    def multiply(lhs, rhs):
        kernel = lambda a, b: [kernel_in_numpy(problem, a, b)]  # noqa: E731
        return product.run_fused(kernel, problem, contraction, shape, lhs, [rhs])[0]

    actual = on_cpu(multiply, lhs, rhs)
    assert_same(actual, exact_einsum(str(contraction), lhs, rhs).astype(F32))


@pytest.mark.parametrize("dtype", [BF16, F32])
@settings(max_examples=300)
@given(contractions(sizes=(1, 3, 8, 100, 1024)))
def test_the_kernel_can_take_it(dtype, drawn):
    problem = arranged(*drawn, dtype)
    assert len(problem.batch) <= MAX_BATCH_RANK
    assert problem.c.runs[-1] == problem.n
    assert set(problem.c.runs) == {problem.m, problem.n, *problem.batch}
    for stack, kept in ((problem.a, problem.m), (problem.b, problem.n)):
        assert set(stack.runs) - set(problem.batch) == {kept, problem.k}
        assert stack.runs[-1] in ((problem.k, kept) if dtype == BF16 else (problem.k,))
    for stack in (problem.a, problem.b, problem.c):
        assert stack.shape[-1] * stack.dtype.itemsize % 16 == 0
    config_rules.check(planner.choose_config(problem, Card(HOPPER)))


def test_only_the_array_that_needs_it_is_copied():
    split_contraction = Contraction((2, 0, 3), (2, 3, 1), (0, 1))
    problem = arranged(split_contraction, dict.fromkeys(range(4), 64))
    assert [stack.copied for stack in (problem.a, problem.b, problem.c)] == [True, False, False]

    odd_depth = arranged(Contraction((0, 2), (2, 1), (0, 1)), {0: 64, 1: 64, 2: 63})
    assert [stack.copied for stack in (odd_depth.a, odd_depth.b, odd_depth.c)] == [
        True,
        False,
        False,
    ]
    assert (odd_depth.a.shape, odd_depth.a.transposed) == ((64, 64), False)


@pytest.mark.parametrize(("k", "padded"), [(3, 8), (130, 192), (4099, 4160), (4104, 4104)])
def test_a_long_row_that_needs_padding_is_padded_to_cache_lines(k, padded):
    problem = arranged(Contraction((0, 2), (1, 2), (0, 1)), {0: 64, 1: 64, 2: k})
    assert problem.a.shape == problem.b.shape == (64, padded)
