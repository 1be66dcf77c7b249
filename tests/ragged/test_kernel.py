"""The ragged kernel, on the card or simulated. Each element is exact."""

import functools

import jax
import numpy as np
import pytest

import jax_gpumem as gm
from tests.gemm.test_values import config
from tests.helpers import BF16, F16, F32, assert_same, integers, into_poison
from tests.ragged import reference
from tests.simulator.in_jax import only_without_a_gpu

SMALL = config(64, 64, stages=2)
LARGEST = 2**31 - 1


def forward_and_backward(config, x, w, g, sizes):
    y, pull_back = jax.vjp(functools.partial(gm.ragged_dot, group_sizes=sizes, config=config), x, w)
    return y, *pull_back(g)


def check(shape, sizes, config=SMALL, dtype=BF16):
    m, n, k = shape
    shapes = (m, k), (len(sizes), k, n), (m, n)
    x, w, g = (integers(shape, dtype, seed) for seed, shape in enumerate(shapes))
    # Rows that are in no group, and the weights of an empty one, must reach nothing.
    spans = reference.spans(sizes, m)
    x[spans[-1].stop :] = g[spans[-1].stop :] = np.nan
    w[[rows.start == rows.stop for rows in spans]] = np.nan
    ours = functools.partial(forward_and_backward, config)
    arguments = x, w, g, np.array(sizes, np.int32)
    for i, expected in enumerate(reference.forward_and_backward(*arguments)):
        assert_same(into_poison(lambda *xs, i=i: ours(*xs)[i], *arguments), expected)


# M, N and K, then the sizes.
CASES = {
    "empty groups": ((16, 32, 64), [8, 0, 8, 0]),
    "no rows at all": ((16, 32, 64), [0, 0]),
    "NaN after the last group": ((256, 64, 64), [128]),
    "a group of one row": ((32, 32, 64), [1, 15, 0, 16]),
    "negative, and past the end": ((100, 32, 64), [30, -5, -LARGEST, 50, LARGEST, LARGEST, 9]),
    "sizes beyond the first 32": ((90, 8, 8), [3, *[0] * 30, 5, 7, *[0] * 30, 70]),
    "pairs within a group": ((330, 72, 136), [192, 129], config(64, 64, 2, stages=3)),
    "the planner's tile, odd sides": ((150, 133, 21), [70, 77], None, F16),
    "TF32, two slabs": ((70, 66, 41), [33, 2, 30], config(256, 64, cluster_n=2), F32),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_element_forward_and_backward(place, case):
    check(*case)


@pytest.mark.parametrize(
    "place", [pytest.param("on the card", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("groups", [2, 33, 1024])
@pytest.mark.parametrize("config", [None, gm.GemmConfig(), config(256, 128, cluster_n=2)], ids=str)
def test_many_tiles_and_groups(place, groups, config):
    rng = np.random.default_rng(groups)
    check((9000, 384, 384), rng.multinomial(8900, rng.dirichlet([0.5] * groups)), config)


@pytest.mark.gpu
def test_chained_in_a_cuda_graph_with_new_sizes_and_buffers():
    def chain(product, x, w, sizes):
        for _ in range(8):
            x = product(x, w, sizes).clip(-2, 2)
        return x

    def exact(x, w, sizes):
        return reference.forward_and_backward(x, w, x, sizes)[0]

    run = jax.jit(functools.partial(chain, functools.partial(gm.ragged_dot, implementation="cuda")))
    kept = []
    for seed, sizes in enumerate(([100, 0, 200], [0, 299, 0], [1, 2, 3])):
        arguments = (
            integers((300, 136), seed=seed),
            integers((3, 136, 136), seed=9),
            np.int32(sizes),
        )
        kept.append(jax.device_put(arguments))
        assert_same(run(*kept[-1]), chain(exact, *arguments))


# By name: the header, a text in it, and what replaces that.
BUGS = {
    "one operand is not cleared": ("masking_consumer.cuh", "clear_outside(stages_[stage].b);", ""),
    "a chunk overruns its group": ("ragged_store.cuh", "row + Chunk::kRows <= end", "row < end"),
}


@only_without_a_gpu
@pytest.mark.parametrize("place", ["simulated"], indirect=True)
@pytest.mark.parametrize("edit", BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_found(place, edit_header, edit):
    edit_header(*edit)
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        check((40, 8, 8), [5, 7, 9])
