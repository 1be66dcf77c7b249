"""Stream-K: its values in any order of the CTAs, its protocol, and where it is on offer."""

import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem._card import HOPPER, Card
from jax_gpumem._cuda import simulated_launch
from jax_gpumem._gemm import candidates, config_rules, cost
from jax_gpumem._gemm.cuda import plan
from jax_gpumem._ops.dense.cases import model_shapes
from jax_gpumem._ops.dense.cases.benchmark import TABLES, layer_products
from jax_gpumem._simulator import addresses, scheduler
from tests.gemm.test_values import NN, NT, TN, check, config
from tests.gemm_kernels import arranged
from tests.helpers import BF16, F16, F32, assert_same, integers
from tests.simulator.in_jax import only_without_a_gpu

CARD = Card(HOPPER)
simulated = pytest.mark.parametrize(
    "place", [pytest.param("simulated", marks=only_without_a_gpu)], indirect=True
)


@pytest.fixture
def clusters(monkeypatch):
    """Sets how many the simulated card holds."""
    return functools.partial(monkeypatch.setattr, simulated_launch, "_RESIDENT_CLUSTERS")


def one_at_a_time(monkeypatch, order):
    """As if other streams held all the SMs but one, which takes the clusters in this order."""
    run = scheduler.run

    def reordered(gpu):
        gpu.unlaunched = type(gpu.unlaunched)(order(list(gpu.unlaunched)))
        run(gpu)

    monkeypatch.setattr(scheduler, "run", reordered)
    monkeypatch.setattr(scheduler._Scheduler, "_has_room", lambda _: False)


def real_product(m, n, k, stream_k):
    """A function that runs it, and the exact result."""
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(BF16) for shape in ((m, k), (k, n)))
    tiles = config(64, 64, stream_k=stream_k)

    def run():
        product = jax.jit(lambda a, b: gm.matmul(a, b, preferred_element_type=F32, config=tiles))
        return np.asarray(product(a, b))

    return run, a.astype(np.float64) @ b.astype(np.float64)


# Each has the number of clusters, and then what `check` takes.
CASES = {
    "multicast, held chunks": (3, NN, (200, 520, 264), config(128, 128, 2, stream_k=4)),
    "ping-pong, two slabs": (4, NT, (200, 136, 424), config(128, 64, ping_pong=True, stream_k=7)),
    "runs that wrap, groups of K": (
        *(5, TN, (72, 120, 1224)),
        *(config(64, 64, cluster_n=2, k_group_size=2, stream_k=9), F16),
    ),
    "padded tiles, batched, odd rows": (
        *(7, "bmk,bnk->bmn", (20, 67, 200, 2)),
        *(config(64, 80, stream_k=3, direct_store=True), F32),
    ),
    "three levels": (66, NN, (8, 64, 66 * 64), config(64, 64, stream_k=128)),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_element(place, clusters, case):
    clusters(case[0])
    check(place, *case[1:])


@simulated
def test_the_bits_do_not_depend_on_who_runs_when(place, clusters, monkeypatch):
    """Two tiles share 19 clusters, so one cluster has a part of each, and the trees two levels."""
    clusters(19)
    run, exact = real_product(24, 72, 19 * 64 - 8, stream_k=19)
    together = run()
    np.testing.assert_allclose(together, exact, rtol=0, atol=2**-14)
    for order in (list, reversed):
        with monkeypatch.context() as patch:
            one_at_a_time(patch, order)
            assert_same(run(), together)


def rerun_in_the_same_workspace(monkeypatch):
    """A first launch finds random bits there, and a second what the first has left."""
    run, left = scheduler.run, []

    def in_the_old_workspace(gpu):
        workspace = gpu.region_in(addresses.buffer_address(3) >> addresses.WINDOW_SHIFT).data
        workspace[:] = (
            left[0] if left else np.random.default_rng(0).integers(256, size=len(workspace))
        )
        run(gpu)
        left.append(workspace.copy())

    monkeypatch.setattr(scheduler, "run", in_the_old_workspace)
    a, b = integers((24, 184), BF16, 0), integers((184, 64), BF16, 1)
    tiles = config(64, 64, stream_k=3)
    product = jax.jit(lambda a, b: gm.matmul(a, b, preferred_element_type=F32, config=tiles))
    for x in (b, -b):
        assert_same(product(a, x), a.astype(F32) @ x.astype(F32))


@simulated
def test_a_launch_leaves_nothing_that_fools_the_next(place, clusters, monkeypatch):
    clusters(3)
    rerun_in_the_same_workspace(monkeypatch)


@pytest.mark.slow
def test_epilogues_run_once_on_the_whole_sums(place, clusters):
    clusters(5)
    x, gate, up = (integers(s, BF16, i, 1) for i, s in enumerate([(72, 264), *[(264, 88)] * 2]))
    residual = integers((72, 88), F32, 3)
    first, second = (x.astype(F32) @ w.astype(F32) for w in (gate, up))

    def epilogue(xp, acc):
        y = xp.maximum(acc + residual, 0)
        return y, y.sum(0), y.max(1)

    tiles = config(64, 80, ping_pong=True, stream_k=5)
    found = gm.fused_matmul(
        x, gate, functools.partial(epilogue, jnp), preferred_element_type=F32, config=tiles
    )
    assert_same(found, epilogue(np, first))
    gated = gm.gated_matmul(
        x, gate, up, activation=jax.nn.relu, config=config(128, 128, stream_k=5)
    )
    assert_same(gated, (np.maximum(first, 0) * second).astype(BF16))


UNORDERED = "a release or an acquire at gpu scope is missing.*stream_k_sums.cuh"
# By name: a text in arrival_counter.cuh, what replaces it, and the finding.
BUGS = {
    "the keeper does not acquire": ("ld.acquire.gpu", "ld.relaxed.gpu", UNORDERED),
    "an arrival releases to its cluster": ("atom.acq_rel.gpu", "atom.acq_rel.cluster", UNORDERED),
    "the tag is left behind": ("if (all_came) asm", "if (false) asm", "are not equal"),
}


@pytest.mark.slow
@simulated
@pytest.mark.parametrize(("old", "new", "finding"), BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_found(place, clusters, edit_header, monkeypatch, old, new, finding):
    clusters(3)
    edit_header("arrival_counter.cuh", old, new)
    with pytest.raises((jax.errors.JaxRuntimeError, AssertionError), match=f"(?s){finding}"):
        rerun_in_the_same_workspace(monkeypatch)


@pytest.mark.parametrize(
    ("fields", "rule"),
    [
        ({"stream_k": 129}, "stream_k must be from 1 to 128"),
        ({"stream_k": 2, "split_k": 2}, "stream_k must be 1 with a split K"),
        ({"stream_k": 2, "tile_n": 192, "ping_pong": True}, "stream-K kernel has room for 160"),
        ({"tile_n": 144, "cluster_m": 4}, r"a multiple of 8 \* config.cluster_m"),
        ({"tile_n": 144, "cluster_k": 2}, "tile_n must be .* with a split K"),
    ],
)
def test_a_config_that_cannot_be_built_is_named(fields, rule):
    with pytest.raises(ValueError, match=rule):
        config_rules.check(gm.GemmConfig(**fields))


def _ragged(x, w, **keywords):
    return gm.ragged_dot(x, w[None], jnp.array([len(x)]), **keywords)


def _convolution(x, w, **keywords):
    numbers = {"dimension_numbers": ("NWC", "WIO", "NWC")}
    return gm.conv_general_dilated(x[None], jnp.stack([w] * 3), (1,), "SAME", **numbers, **keywords)


def _fp8(x, w, **keywords):
    x, w, one = x.astype(jnp.float8_e4m3fn), w.astype(jnp.float8_e4m3fn), jnp.ones((1, 1))
    return gm.scaled_matmul(x, w, one, one, **keywords)


@pytest.mark.parametrize(
    "fields",
    [{"stream_k": 2, "tile_n": 128}, {"tile_n": 112}, {"tile_m": 120, "tile_n": 128}],
    ids=str,
)
@pytest.mark.parametrize(
    ("op", "implementation", "arch"),
    [
        *((op, "cuda", "sm_90a") for op in (_ragged, _convolution, _fp8)),
        *((op, "pallas", "sm_90a") for op in (gm.matmul, _ragged, _fp8)),
        (gm.matmul, "cuda", "sm_100a"),
    ],
)
def test_other_kernels_refuse(op, implementation, arch, fields):
    call = functools.partial(op, implementation=implementation, config=gm.GemmConfig(**fields))
    x = jax.ShapeDtypeStruct((512, 512), BF16)
    with gm.options(arch=arch), pytest.raises(gm.UnsupportedError, match=next(iter(fields))):
        gm.explain(call, x, x)


@pytest.mark.parametrize(
    ("text", "sizes", "offered"),
    [(NN, (1600, 3072, 768), True), (TN, (384, 768, 40000), True), (NN, (32768,) * 3, False)],
)
def test_autotune_tries_it_where_sms_would_idle_and_the_planner_never(text, sizes, offered):
    problem = arranged(text, sizes=dict(zip("mnk", sizes, strict=True)))
    planned, *others = candidates.shortlist(problem, CARD, lambda x: plan(problem, x, CARD).config)
    assert (planned.stream_k, planned.tile_n % 32) == (1, 0)
    assert any(x.stream_k > 1 for x in others) == offered
    assert text == TN or any(x.tile_n in config_rules.FINE_WIDTHS for x in others)


def test_the_fit_finds_the_constants_that_made_the_times(monkeypatch, capsys):
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools/measure_planner.py"))
    configs = [
        config(128, 128, ping_pong=ping_pong, stream_k=parts)
        for ping_pong in (False, True)
        for parts in (1, 2, 5, 20)
    ]
    rows = []
    for size in (256, 768, 1600):
        problem = arranged(sizes={"m": size, "n": size, "k": 8192})
        with monkeypatch.context() as patch:
            patch.setattr(cost, "FIX_UP", np.array([2, 1e-5, 3e-6, 1e-7]))
            times = dict(
                zip(configs, cost.predicted(problem, cost.Table(configs), CARD), strict=True)
            )
        rows.append(
            {"stream_k": 1, "best": 1, "fix_ups": [*tool["_fix_ups"](problem, times, CARD)]}
        )
    tool["_report_stream_k"](rows)
    assert "FIX_UP = np.array([2, 1e-05, 3e-06, 1e-07])" in capsys.readouterr().out


def test_the_fit_sees_none_of_the_benchmark_s_layers():
    judged = TABLES["model_shapes"].cases
    assert (len(set(judged)), {x.order for x in judged}) == (40, {"NN", "NT", "TN"})

    def weights(x):
        return frozenset((x.m, x.n) if x.order == "TN" else (x.n, x.k))

    fitted = layer_products(model_shapes.INVENTED, 300, seed=1)
    assert not {*map(weights, judged)} & {*map(weights, fitted)}
