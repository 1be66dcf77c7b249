"""Every CUDA kernel that an H100 can run, on the card or simulated. Each element is exact."""

import contextlib
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem._gemm import budget, config_rules, menu
from jax_gpumem._simulator import memory
from tests.helpers import (
    BF16,
    F16,
    F32,
    ORDERS,
    assert_same,
    exact_einsum,
    integers,
    into_poison,
    subscripts,
)
from tests.simulator.in_jax import only_without_a_gpu

NN, NT, TN, TT = map(subscripts, ORDERS)


def config(tile_m, tile_n, cluster_m=1, **fields):
    return gm.GemmConfig(tile_m=tile_m, tile_n=tile_n, cluster_m=cluster_m, **fields)


mma_sync = functools.partial(config, mma_sync=True)


def for_its_own_card(place, config):
    simulates_ampere = config.mma_sync and place == "simulated"
    return gm.options(arch="sm_80") if simulates_ampere else contextlib.nullcontext()


def check(place, text, sizes, config, dtype=BF16, result=None):
    sizes = dict(zip("mnkb", sizes, strict=False))
    if place == "on the card" and budget.is_persistent(config):
        # So that each CTA has several tiles there too.
        sizes |= {"m": sizes["m"] + 3072, "n": sizes["n"] + 3072}
    shapes = ([sizes[x] for x in letters] for letters in text.split("->")[0].split(","))
    a, b = (integers(shape, dtype, seed) for seed, shape in enumerate(shapes))
    ours = functools.partial(gm.einsum, text, preferred_element_type=result, config=config)
    with for_its_own_card(place, config):
        assert_same(into_poison(ours, a, b), exact_einsum(text, a, b).astype(result or dtype))


# Sizes are M, N, K and the batch.
CASES = {
    "the default": (NN, (264, 264, 328), gm.GemmConfig()),
    "TF32": (NT, (136, 136, 100), config(64, 64, cluster_n=2), F32),
    "two instructions wide": (TN, (136, 648, 200), config(128, 320, 2)),
    "two boxes tall": (NT, (72, 584, 72), config(64, 288), F16, F32),
    "part of a panel": (NN, (264, 328, 136), config(256, 160, cluster_n=2)),
    "overlapping chunks": (TT, (136, 200, 72), config(128, 96, 2, eviction_hint=True)),
    "steps of 16": (NT, (136, 312, 72), config(128, 144, 2)),
    "steps of 16, two instructions wide": (NN, (72, 552, 72), config(64, 272), BF16, F32),
    "a fine height": (NN, (331, 200, 136), config(136, 128, 2)),
    "a fine height, shared rows": (
        NT,
        (205, 264, 328),
        config(88, 128, cluster_n=2, stages=2),
        F16,
    ),
    "a fine height, ping-pong": (NN, (509, 136, 72), config(168, 128, ping_pong=True)),
    "a fine height, above M": ("bmk,kn->mbn", (13, 72, 200, 3), config(248, 64, k_group_size=2)),
    "a fine height, two slabs": (NT, (197, 328, 64), config(192, 256, 2, cluster_n=2)),
    "a fine height, M-major": (TN, (136, 72, 72), config(200, 64)),
    "a fine height, float32 sums": (NN, (136, 72, 72), config(72, 256), BF16, F32),
    "odd rows": (NN, (136, 257, 72), config(128, 224, direct_store=True)),
    "odd float32 rows": (
        "bmk,kn->mbn",
        (40, 67, 40, 3),
        config(64, 64, direct_store=True),
        BF16,
        F32,
    ),
    "ping-pong": (NN, (264, 392, 264), config(64, 128, 2, ping_pong=True, stages=3)),
    "ping-pong, one stage a tile": (
        *("bmk,bnk->bmn", (136, 70, 64, 3)),
        config(128, 64, ping_pong=True, direct_store=True),
    ),
    "ping-pong, groups of K": (TN, (200, 136, 328), config(64, 64, ping_pong=True, k_group_size=2)),
    "one row": (NN, (1, 200, 600), config(8, 128, cluster_k=3, eviction_hint=True)),
    "swapped, shared": (NT, (45, 330, 264), config(32, 256, cluster_n=2, cluster_k=2), F16),
    "swapped, M-major": (TN, (21, 67, 520), config(16, 64, 2, cluster_k=4), BF16, F32),
    "swapped TF32": (NT, (13, 70, 200), config(16, 64, cluster_k=7), F32),
    "narrow, N-major": (TN, (300, 7, 200), config(256, 8)),
    "narrow, batched": ("bmk,nk->bmn", (70, 36, 136, 2), config(64, 32, cluster_k=2)),
    "layers of four": (NN, (136, 136, 328), config(64, 64, 2, cluster_n=2, cluster_k=2, stages=2)),
    "eight layers": (TT, (40, 56, 1160), config(64, 64, cluster_k=8, k_group_size=2)),
    "slices outside": (NT, (9, 70, 200), config(128, 128, 2, cluster_n=2, stages=2)),
    "panels outside": (TN, (72, 136, 136), config(256, 128, cluster_n=4, stages=2)),
    "workspace from registers": (NN, (137, 70, 264), config(256, 64, 2, split_k=3)),
    "workspace": ("bmk,bkn->bmn", (72, 131, 520, 2), config(128, 160, cluster_k=2, split_k=2)),
    "eleven parts": (NT, (9, 70, 1416), config(16, 64, split_k=11), F16),
    "more parts than K has": (NN, (72, 72, 136), config(64, 64, cluster_k=2, split_k=32)),
    "mma.sync": (NN, (136, 264, 264), mma_sync(128, 256)),
    "mma.sync, tall": (TT, (264, 70, 75), mma_sync(256, 128, stages=2), F16),
    "mma.sync, one warp": (TN, (37, 71, 203), mma_sync(16, 64, split_k=4, eviction_hint=True)),
    "mma.sync, TF32": (NT, (70, 71, 203), mma_sync(64, 64), F32),
    "mma.sync, batched": ("kbm,nk->bmn", (40, 132, 8, 2), mma_sync(32, 128), BF16, F32),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_element(place, case):
    check(place, *case)


def valid(heights=config_rules.TILE_HEIGHTS, **fields):
    widths = config_rules.TILE_WIDTHS + config_rules.FINE_WIDTHS
    for tile in itertools.product(heights, widths):
        with contextlib.suppress(ValueError):
            config_rules.check(candidate := config(*tile, **fields))
            yield candidate


EVERY_TILE = [
    *valid(cluster_m=2, direct_store=True),
    *valid(ping_pong=True),
    *valid(cluster_m=2, stream_k=3),
    *valid(cluster_k=3),
    *valid(mma_sync=True),
]


@pytest.mark.parametrize(
    "place", [pytest.param("on the card", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize(("turn", "config"), list(enumerate(EVERY_TILE)), ids=str)
def test_every_tile(place, turn, config):
    sizes = (520, (776, 777, 778)[turn % 3], 584)
    check(place, subscripts(ORDERS[turn % 4]), sizes, config, result=F32 if turn % 5 == 0 else None)


@pytest.mark.parametrize(
    "place", [pytest.param("on the card", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize(
    ("turn", "config"),
    list(enumerate({menu.compiled_part(x): x for x in menu.FOR_HOPPER}.values())),
    ids=str,
)
def test_every_kernel_of_the_planner(place, turn, config):
    depth = 200 if budget.is_persistent(config) else 2120
    check(place, subscripts(ORDERS[turn % 4]), (137, 328, depth), config)


@pytest.mark.parametrize("config", [CASES[name][2] for name in ("swapped TF32", "mma.sync, TF32")])
def test_float32_is_rounded_and_keeps_nan_and_infinity(place, config):
    values = [1 + 2.0**-12, 1 + 2.0**-11 + 2.0**-12, np.inf, np.uint32(2**31 - 1).view(np.float32)]
    a, b = np.zeros((4, 200), np.float32), np.zeros((70, 200), np.float32)
    a[:, -1], b[:, -1] = values, 1
    with for_its_own_card(place, config):
        found = jax.jit(lambda a, b: gm.matmul(a, b.T, config=config))(a, b)
    assert_same(found, np.tile(np.float32([[1], [1 + 2.0**-10], [np.inf], [np.nan]]), (1, 70)))


def test_the_parts_of_k_are_added_in_order(place):
    """Each 1 is lost beside 2^24, unless two of them are added first."""
    a, b = np.zeros((8, 9 * 64), BF16), np.ones((9 * 64, 64), BF16)
    a[:, ::64] = [2**24, 1, 1, 1, 0, 0, 1, 0, 0]
    split = config(8, 64, cluster_k=3, split_k=3)
    found = jax.jit(lambda a, b: gm.matmul(a, b, preferred_element_type=F32, config=split))(a, b)
    assert_same(found, np.full((8, 64), 2**24, np.float32))


@only_without_a_gpu
@pytest.mark.parametrize("place", ["simulated"], indirect=True)
def test_a_peer_s_sums_are_read_only_where_they_are_stored(place, monkeypatch):
    """Only a store makes a CTA wait for its loads, before it lets the peer exit."""
    sizes, load = [], memory.load

    def counting(warp, space, places, size, lanes):
        if space == "shared::cluster":
            sizes.append(size * lanes.bit_count())
        return load(warp, space, places, size, lanes)

    monkeypatch.setattr(memory, "load", counting)
    check(place, NN, (40, 264, 128), config(64, 256, cluster_k=2))
    assert sum(sizes) == 2 * 40 * 264 * 4


def test_gradients_take_a_split_config(place):
    def loss(matmul, a, b):
        return (matmul(a, b).astype(F32) * (np.arange(72, dtype=np.float32) % 3)).sum()

    a, b = integers((24, 136), F16, 1), integers((136, 72), F16, 2)
    ours = functools.partial(gm.matmul, config=config(16, 64, cluster_k=2))
    found, expected = (
        jax.jit(jax.grad(functools.partial(loss, matmul), (0, 1)))(a, b)
        for matmul in (ours, jnp.matmul)
    )
    assert_same(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config",
    [
        config(16, 128, cluster_k=4),
        config(128, 128, cluster_k=2, split_k=8),
        config(64, 128, 2, ping_pong=True),
        config(128, 256, 2, stream_k=20),
        config(64, 128, ping_pong=True, stream_k=5),
        mma_sync(64, 128, split_k=4),
    ],
    ids=str,
)
def test_the_bits_are_the_same_on_every_run(config):
    a, b = (jax.random.normal(jax.random.key(i), (512, 8192), F32).astype(BF16) for i in (0, 1))

    @jax.jit
    def product(a, b):
        return gm.matmul(a, b.T, preferred_element_type=F32, implementation="cuda", config=config)

    first = product(a, b)
    assert all(jnp.array_equal(product(a, b), first) for _ in range(200))
