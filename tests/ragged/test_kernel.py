"""The ragged kernel, on the card or simulated. Each element is exact."""

import functools

import jax
import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem._cuda import compiler
from jax_gpumem._ops.ragged import planner
from jax_gpumem._ops.ragged.forms import Form
from tests.gemm.test_values import config
from tests.helpers import BF16, F16, F32, assert_same, integers, into_poison
from tests.ragged import reference
from tests.ragged.checks import (
    LARGEST,
    check,
    check_fused,
    check_gate_gradient,
    check_gathered,
    check_summed,
)
from tests.simulator.in_jax import only_without_a_gpu

pytestmark = pytest.mark.slow

# M, N and K, then the sizes.
CASES = {
    "empty groups": ((16, 32, 64), [8, 0, 8, 0]),
    "no rows at all": ((16, 32, 64), [0, 0]),
    "NaN after the last group": ((256, 64, 64), [128]),
    "a group of one row": ((32, 32, 64), [1, 15, 0, 16]),
    "negative, and past the end": ((100, 32, 64), [30, -5, -LARGEST, 50, LARGEST, LARGEST, 9]),
    "sizes beyond the first 32": ((90, 8, 8), [3, *[0] * 30, 5, 7, *[0] * 30, 70]),
    "pairs within a group": ((200, 24, 72), [66, 129], config(64, 64, 2, stages=3)),
    "an idle warpgroup, odd sides": ((150, 133, 21), [10, 137], config(128, 192), F16),
    "ping-pong": ((200, 40, 72), [0, 131, 60], config(64, 64, ping_pong=True, stages=3)),
    "TF32, two slabs": ((70, 66, 41), [33, 2, 30], config(256, 64, cluster_n=2), F32),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_element_forward_and_backward(place, case):
    check(*case)


@pytest.mark.parametrize(
    ("check", "case"),
    [
        (check, ((101, 32, 64), [30, -5, -LARGEST, 50, LARGEST, LARGEST, 9])),
        (check, ((91, 8, 8), [3, *[0] * 30, 5, 7, *[0] * 102, 5, 70])),
        (check, ((201, 24, 136), [3, 66, 129], config(64, 64, 2, stages=3))),
        (check_gathered, ((151, 24, 72), [3, 0, 135], config(64, 64, ping_pong=True, stages=3))),
    ],
    ids=["hostile sizes", "ties, and a second turn that is not full", "pairs", "gathered"],
)
def test_a_weight_gradient_that_takes_its_largest_groups_first(place, monkeypatch, check, case):
    """No other test has these shapes, so no plan for them is cached."""
    monkeypatch.setattr(planner, "_LEAST_FLOPS_TO_BALANCE", 0)
    names, build = [], compiler.compile_cached
    monkeypatch.setattr(compiler, "compile_cached", lambda *xs: names.append(xs[0]) or build(*xs))
    check(*case)
    assert any(name.endswith("_balanced") for name in names)


def test_gathered_rows(place):
    check_gathered((150, 24, 136), [3, 0, 135], config(128, 64, 2, cluster_n=2, stages=2))


def test_summed_rows(place):
    check_summed((90, 77, 24), [70, 0, 9], config(64, 128, ping_pong=True, stages=2), F16)


def test_a_gate_s_two_terms_are_one_product(place):
    sizes = [5, 0, 40] if place == "simulated" else [5, 0, 4000, 3333]
    check_gate_gradient((sum(sizes) + 70, 72, 24), sizes, config(64, 128, stages=3))


@pytest.mark.parametrize("gathers", [False, True])
def test_epilogues_and_gates(place, gathers):
    check_fused((60, 72, 72), [5, 0, 40], config(128 if gathers else 64, 128), gathers=gathers)


@pytest.mark.parametrize(
    "place", [pytest.param("on the card", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("check", [check, check_gathered, check_summed, check_fused])
@pytest.mark.parametrize(
    ("groups", "dtype", "config"),
    [
        (2, BF16, None),
        (1024, BF16, None),
        (33, F32, None),
        (33, F16, gm.GemmConfig()),
        (1024, BF16, config(128, 256)),
        (2, F32, config(256, 128, cluster_n=2)),
        (33, BF16, config(256, 128, cluster_n=2)),
        (33, BF16, config(128, 128, ping_pong=True)),
    ],
    ids=str,
)
def test_many_tiles_and_groups(place, check, groups, dtype, config):
    if check is check_fused:
        groups = min(groups, 33)  # Its reference multiplies every row by every group's weights.
    rng = np.random.default_rng(groups)
    check((9000, 384, 384), rng.multinomial(8900, rng.dirichlet([0.5] * groups)), config, dtype)


def test_pairs_never_span_two_groups_of_a_weight_gradient(place):
    # Three tiles along M, so each group's last pair is half outside it.
    tile = 64 if place == "simulated" else 128
    x, g = integers((5 * tile, 3 * tile), seed=1), integers((5 * tile, 3 * tile), seed=2)
    if place == "simulated":
        g = g[:, :8]
    sizes, numbers = np.int32([3 * tile, 2 * tile]), Form.DEPTH.dimension_numbers
    product = functools.partial(
        gm.ragged_dot_general, ragged_dot_dimension_numbers=numbers, config=config(tile, tile, 2)
    )
    w = np.zeros((2, x.shape[1], g.shape[1]), BF16)
    expected = reference.forward_and_backward(x, w, g, sizes)[2]
    assert_same(into_poison(product, x, g, sizes), expected)


@pytest.mark.gpu
def test_chained_in_a_cuda_graph_with_new_sizes_and_buffers():
    def chain(product, x, w, sizes):
        for _ in range(8):
            x = product(x, w, sizes).clip(-2, 2).astype(BF16)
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


WRONG = AssertionError, "Arrays are not equal"
# By name: the header, a text in it and what replaces that, then a check and how it fails.
BUGS = {
    "one operand is not cleared": (
        ("ragged_consumer.cuh", "clear_outside(stages_[stage].b);", ""),
        *(check, WRONG),
    ),
    "a chunk overruns its group": (
        ("ragged_store.cuh", "row + Chunk::kRows <= end", "row < end"),
        *(check, WRONG),
    ),
    "an index is not checked": (
        ("gather_loader.cuh", "row < source_.rows ?", "row != kNoRow ?"),
        *(check_gathered, (jax.errors.JaxRuntimeError, "out of bounds")),
    ),
}


@only_without_a_gpu
@pytest.mark.parametrize("place", ["simulated"], indirect=True)
@pytest.mark.parametrize(("edit", "check", "failure"), BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_found(place, edit_header, edit, check, failure):
    edit_header(*edit)
    with pytest.raises(failure[0], match=failure[1]):
        check((40, 8, 8), [9, 7, 9])
