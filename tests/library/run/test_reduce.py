"""Row reductions over a warp, a CTA and a cluster: their order, their bits, and their reuse."""

import numpy as np
import pytest

from tests.library.run.launching import expect, random, switch

# A cluster's reduction has two buffers with two parities each, and the fifth round reuses both.
ROUNDS = 5
AFFINE, SUM = "Affine, Compose", "float, Sum"
MAX, MIN = "double, Max", "i32, Min"
# The operation and the other template arguments of each function in kernels/reduce.cuh.
LANES = [(AFFINE, 32), (AFFINE, 4), (SUM, 32), (MAX, 16), (MIN, 2), (SUM, 1)]
CTAS = [(AFFINE, 1, 0), (AFFINE, 5, 0), (AFFINE, 2, 3), (SUM, 4, 0)]
CLUSTERS = [(AFFINE, 3, 1), (AFFINE, 1, 3), (AFFINE, 7, 5), (SUM, 2, 4)]


def source(function, cases):
    calls = (f"{function}<{', '.join(map(str, case))}>({{{ROUNDS}, x, out}})" for case in cases)
    return f"""
#include "reduce.cuh"

__global__ void reduce(u32 variant, const void* x, void* out) {{
  {switch(calls)}
}}
"""


def compose(x):
    scale, shift, count = x[:, 0].T
    for then_scale, then_shift, then_count in x[:, 1:].transpose(1, 2, 0):
        scale, shift = then_scale * scale, then_scale * shift + then_shift
        count = count + then_count
    return np.stack([scale, shift, count], axis=1)


def sum_in_pairs(x):
    while x.shape[1] > 1:
        x = x[:, 0::2] + x[:, 1::2]
    return x[:, 0]


def rows_and_results(operation, groups, threads):
    """Inputs for `groups` reductions a round, and the exact bits that every thread must get."""
    shape = (ROUNDS * groups, threads)
    reals = np.random.default_rng(threads).normal(size=shape)
    # The scales are odd, so that no product loses an earlier factor.
    x, reduce = {
        AFFINE: (random((*shape, 3), np.uint32) | np.uint32([1, 0, 0]), compose),
        SUM: (reals.astype(np.float32), sum_in_pairs),
        MAX: (reals, lambda x: x.max(axis=1)),
        MIN: (random(shape, np.int32), lambda x: x.min(axis=1)),
    }[operation]
    return x, expect(np.repeat(reduce(x)[:, None], threads, axis=1))


@pytest.mark.parametrize("case", LANES, ids=str)
def test_runs_of_lanes(check, case):
    operation, lanes = case
    arguments = LANES.index(case), *rows_and_results(operation, 64 // lanes, lanes)
    check(source("over_lanes", LANES), "reduce", *arguments, block=64, arch="sm_80")


@pytest.mark.parametrize("case", CTAS, ids=str)
def test_a_cta(check, case):
    operation, warps, barrier = case
    arguments = CTAS.index(case), *rows_and_results(operation, 1, 32 * warps)
    block = 32 * (warps + bool(barrier))
    check(source("over_cta", CTAS), "reduce", *arguments, block=block, arch="sm_80")


@pytest.mark.parametrize("case", CLUSTERS, ids=str)
def test_a_cluster(check, case):
    operation, warps, ctas = case
    arguments = CLUSTERS.index(case), *rows_and_results(operation, 1, 32 * warps * ctas)
    launch = {"grid": ctas, "cluster": ctas, "block": 32 * warps}
    check(source("over_cluster", CLUSTERS), "reduce", *arguments, **launch)
