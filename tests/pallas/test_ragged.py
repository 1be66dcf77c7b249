"""The Pallas kernels' ragged products, interpreted or on the card."""

import functools

import jax
import numpy as np
import pytest

import jax_gpumem as gm
from tests.gemm.test_values import config
from tests.helpers import BF16, F16, F32, assert_same
from tests.ragged import reference
from tests.ragged.checks import LARGEST, check, check_fused, forward_and_backward, plain_arguments

pytestmark = pytest.mark.timeout(180, method="thread")

SMALL = config(128, 64, stages=2)
SIZES = {
    "empty groups": [8, 0, 8, 0],
    "no rows at all": [0, 0, 0, 0],
    "NaN after the last group": [128, 0, 0, 0],
    "a group of one row": [1, 15, 0, 16],
    "negative, and past the end": [30, -LARGEST, LARGEST, LARGEST],
    "a group longer than the ring": [3, 139, 0, 5],
}


@pytest.fixture(autouse=True)
def on_pallas():
    with gm.options(implementation="pallas"):
        yield


@pytest.mark.slow
def test_one_program_takes_any_sizes(anywhere):
    product = functools.partial(gm.ragged_dot, config=SMALL)
    step = jax.jit(functools.partial(forward_and_backward, product))
    for sizes in SIZES.values():
        arguments = plain_arguments((150, 32, 64), sizes)
        assert_same(step(*arguments), reference.forward_and_backward(*arguments))


@pytest.mark.slow
@pytest.mark.parametrize("anywhere", ["sm_90a"], indirect=True)
def test_pairs_stay_within_a_group_in_tf32(anywhere):
    check((140, 24, 72), [66, 69], config(64, 64, 2, stages=3), F32)


@pytest.mark.slow
@pytest.mark.parametrize("anywhere", ["sm_100a"], indirect=True)
def test_epilogues_and_gates(anywhere):
    check_fused((60, 40, 24), [5, 0, 40], SMALL, gathers=True)


@pytest.mark.gpu
@pytest.mark.parametrize("check", [check, check_fused])
@pytest.mark.parametrize(
    ("groups", "dtype", "config"),
    [
        (2, BF16, None),
        (33, F32, None),
        (33, BF16, gm.GemmConfig()),
        (33, F16, config(64, 128, cluster_n=2)),
    ],
    ids=str,
)
def test_many_tiles_and_groups(check, groups, dtype, config):
    rng = np.random.default_rng(groups)
    check((9000, 384, 384), rng.multinomial(8900, rng.dirichlet([0.5] * groups)), config, dtype)
