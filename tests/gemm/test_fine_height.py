"""Tiles whose height is a multiple of 8. test_values.py has their values in the simulator."""

import itertools

import pytest

from jax_gpumem._card import Card
from jax_gpumem._gemm import budget, candidates, config_rules
from jax_gpumem._gemm.cuda import plan
from tests.gemm.test_values import NN, NT, TN, check, config, valid
from tests.gemm_kernels import arranged, gate, planned
from tests.helpers import BF16, F16, F32, needs_cuda_tools

pytestmark = needs_cuda_tools
CARD = Card.from_arch("sm_90a")


@pytest.mark.parametrize(
    "place", [pytest.param("on the card", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("height", config_rules.FINE_HEIGHTS)
def test_every_height(place, height):
    text, dtype = (NN, BF16) if height % 16 else (NT, F16)
    for tiling in (
        config(height, 128, cluster_n=2, ping_pong=height <= 192),
        config(height, 256 if height <= 192 else 64, 2),
    ):
        check(place, text, (height + 3, 200, 584), tiling, dtype)


def test_eight_heights_share_a_cubin():
    sources = [planned(arch="sm_90a", tile_m=x, tile_n=128).source() for x in range(136, 208, 8)]
    assert [x == sources[0] for x in sources] == [True] * 8 + [False]


@pytest.mark.parametrize(
    "problem",
    [{"text": TN}, {"dtype": F32}, {"result": F32}, {"sizes": {"n": 257}}, {"epilogue": gate}],
    ids=lambda x: next(iter(x)),
)
def test_a_product_that_it_does_not_suit_takes_a_power_of_two(problem):
    assert planned(arch="sm_90a", tile_m=168, tile_n=128, **problem).config.tile_m == 128


def test_that_config_is_always_valid():
    clusters, problem = (1, 2, 4), arranged(TN)
    choices = itertools.product(clusters, clusters, (False, True), (1, 2), range(2, 10))
    names = "cluster_m", "cluster_n", "ping_pong", "k_group_size", "stages"
    tilings = [
        tiling
        for values in choices
        for tiling in valid((72, 136, 200), **dict(zip(names, values, strict=True)))
    ]
    assert {x.tile_m for x in tilings} == {72, 136, 200}
    for tiling in tilings:
        config_rules.check(plan(problem, tiling, CARD).config)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tile_n": 192}, "tile_n must be 64, 128 or 256 with a tile_m that is no power of two"),
        ({"tile_n": 128, "stream_k": 2}, "stream_k must be 1 with a tile_m that is no power"),
        ({"tile_n": 256}, "needs 256 accumulator registers"),
    ],
)
def test_what_it_cannot_build_is_named(fields, message):
    with pytest.raises(ValueError, match=message):
        config_rules.check(config(200, **fields))


def test_the_planner_fills_the_card_with_an_uneven_count_of_tokens():
    problem = arranged(NN, sizes={"m": 1310, "n": 1536, "k": 4096})
    assert budget.blocks(problem, plan(problem, None, CARD).config) == CARD.sm_count


@pytest.mark.parametrize(("text", "offered"), [(NT, True), (TN, False)])
def test_autotune_tries_it_where_it_suits(text, offered):
    problem = arranged(text, sizes={"m": 4096, "n": 4096, "k": 4096})
    tried = candidates.shortlist(problem, CARD, lambda x: plan(problem, x, CARD).config)
    assert any(map(budget.has_fine_height, tried)) == offered
