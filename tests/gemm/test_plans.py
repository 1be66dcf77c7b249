"""What becomes of a config, on each card."""

import functools

import jax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jax_gpumem as gm
from jax_gpumem._card import Card
from jax_gpumem._gemm import budget, candidates, config_rules
from jax_gpumem._gemm.cuda import plan
from tests.gemm_kernels import arranged, planned
from tests.helpers import ORDERS, absent_card, needs_cuda_tools, spec, subscripts

pytestmark = [needs_cuda_tools, pytest.mark.slow]

OLDER_CARDS = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_120a": 99}  # KiB of shared memory
LARGE = spec(4096, 4096)
sizes = st.floats(0, 14).map(lambda exponent: round(2**exponent))
problems = st.builds(
    lambda order, m, n, k: arranged(subscripts(order), sizes={"m": m, "n": n, "k": k}),
    *(st.sampled_from(ORDERS), sizes, sizes, sizes),
)


def explain_one(a=LARGE, b=LARGE, arch="sm_90a", **keywords):
    with gm.options(arch=arch):
        (entry,) = gm.explain(functools.partial(gm.matmul, **keywords), a, b)
    return entry


@pytest.mark.parametrize("arch", OLDER_CARDS)
def test_an_older_card_gets_the_kernel_only_by_name(arch):
    config = explain_one(arch=arch, implementation="cuda").config
    assert config.mma_sync
    for default in (explain_one(arch=arch), explain_one(arch=arch, config=config)):
        assert default.implementation == "xla"
        assert f"have never run on {arch}" in default.reason
    with pytest.raises(gm.UnsupportedError, match=f"{arch} needs a config with mma_sync=True"):
        explain_one(arch=arch, implementation="cuda", config=gm.GemmConfig())
    with pytest.raises(gm.UnsupportedError, match=f"the card is {arch}"):
        explain_one(arch=arch, implementation="pallas")


@given(problems, st.sampled_from(list(OLDER_CARDS)))
def test_the_plan_fits_an_older_card(problem, arch):
    card = Card.from_arch(arch)
    gemm = plan(problem, None, card)
    config_rules.check(gemm.config, card)
    assert gemm._shared_bytes <= OLDER_CARDS[arch] * 1024


def test_stages_that_a_card_has_no_room_for_are_refused():
    config = gm.GemmConfig(tile_n=128, cluster_m=1, mma_sync=True, stages=4)
    assert explain_one(arch="sm_80", implementation="cuda", config=config).config == config
    with pytest.raises(ValueError, match=r"needs 131072 bytes.* an SM has 101376; at most 3"):
        explain_one(arch="sm_86", implementation="cuda", config=config)


def plan_for(arch, m, n, k, order="NN"):
    problem = arranged(subscripts(order), sizes={"m": m, "n": n, "k": k})
    return plan(problem, None, Card.from_arch(arch))


@given(problems)
def test_hopper_s_plan_is_valid_and_copies_no_result(problem):
    gemm = plan(problem, None, Card.from_arch("sm_90a"))
    config_rules.check(gemm.config)
    assert not gemm.problem.c.copied


@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        ((8, 5120, 8192), {"tile_m": 16, "split_k": 1}),
        ((192, 192, 100000), {"cluster_k": 1, "split_k": 22}),
        ((6144, 6144, 6144), {"tile_m": 128, "tile_n": 256, "cluster_m": 2}),
        ((7168, 4096, 12288), {"ping_pong": False}),
        ((7000, 4096, 12288), {"tile_m": 192}),
        ((768, 3072, 16384), {"stream_k": 11}),
        ((16384, 8192, 64), {"eviction_hint": True}),
        ((6000, 6001, 1024), {"ping_pong": True, "direct_store": True}),
    ],
)
def test_each_kind_of_shape_gets_its_kernel(shape, fields):
    config = plan_for("sm_90a", *shape).config
    assert {name: getattr(config, name) for name in fields} == fields


def cubins_for_a_sweep(arch, n, k, order="NN"):
    heights = (*range(1, 18), *range(20, 130, 12), *range(130, 4096, 93), 4096)
    gemms = [plan_for(arch, m, n, k, order) for m in heights]
    return len({x.source() for x in gemms}) + any(x.config.split_k > 1 for x in gemms)


@settings(max_examples=20)
@given(sizes.filter(lambda n: n > 1), sizes, st.sampled_from(ORDERS))
@example(2176, 128, "NN")
@example(1024, 16384, "TN")
@example(5793, 1024, "NN")
@example(5793, 1024, "TN")
def test_any_sweep_of_m_needs_few_cubins_on_hopper(n, k, order):
    assert cubins_for_a_sweep("sm_90a", n, k, order) <= 12


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (14336, 4096), (768, 768), (50257, 768)])
def test_a_sweep_of_m_needs_few_cubins_on_an_older_card(n, k):
    assert cubins_for_a_sweep("sm_80", n, k) <= 12


def test_the_parts_of_k_are_not_compiled_in():
    def source(**fields):
        return planned(arch="sm_90a", sizes={"k": 2**16}, cluster_m=1, **fields).source()

    assert source(cluster_k=2, split_k=2) == source(cluster_k=7, split_k=32)


@pytest.mark.parametrize(
    ("m", "k", "parts"),
    [
        (256, 2**16, (4, 32)),
        (256, 64 * 9, (4, 2)),
        (256, 72, (2, 1)),
        (256, 8, (1, 1)),
        (2**13, 2**16, (4, 4)),
        (2**15 + 1, 2**16, (4, 1)),
    ],
)
def test_a_split_is_cut_to_k_and_to_the_workspace(m, k, parts):
    config = explain_one(
        spec(m, k), spec(k, 256), config=gm.GemmConfig(cluster_k=4, split_k=32)
    ).config
    assert (config.cluster_k, config.split_k) == parts


@pytest.mark.parametrize(
    ("m", "n", "fields", "temporary"),
    [
        (2**13, 256, {"split_k": 32}, budget.MAX_WORKSPACE_BYTES),
        (16, 1001, {"tile_m": 16, "cluster_k": 4}, 0),
        (512, 50257, {"direct_store": True}, 0),
        (512, 1001, {"cluster_m": 1, "mma_sync": True}, 0),
    ],
)
def test_the_workspace_is_the_only_temporary(m, n, fields, temporary):
    card = jax.sharding.make_single_device_sharding(absent_card(major=9))
    matmul = functools.partial(gm.matmul, implementation="cuda", config=gm.GemmConfig(**fields))
    program = jax.jit(lambda a, b: matmul(a, b.T), out_shardings=card)
    compiled = program.lower(spec(m, 4096), spec(n, 4096)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes == temporary


@pytest.mark.parametrize(
    ("keywords", "fields", "cause"),
    [
        ({"arch": "sm_100a"}, {"cluster_k": 2}, "split kernel needs cluster_m=1; got 2"),
        ({"arch": "sm_100a"}, {"tile_n": 320}, "Blackwell needs tile_n=64, 128, 192 or 256"),
        ({"implementation": "pallas"}, {"tile_m": 16}, "Pallas needs tile_m=64, 128 or 256"),
        ({"implementation": "pallas"}, {"direct_store": True}, "Pallas needs direct_store=False"),
        ({"a": spec(*jax.export.symbolic_shape("m, 4096"))}, {"split_k": 2}, "are symbolic"),
        ({"a": spec(2**30, 4096)}, {"tile_m": 8, "tile_n": 64}, r"would need 2\^31 CTAs"),
    ],
)
def test_what_a_kernel_lacks_is_named(keywords, fields, cause):
    with pytest.raises(gm.UnsupportedError, match=cause):
        explain_one(**{"implementation": "cuda"} | keywords, config=gm.GemmConfig(**fields))


@pytest.mark.parametrize("arch", ["sm_86", "sm_90a", "sm_100a"])
@settings(max_examples=6)
@given(problems)
def test_autotune_s_candidates_are_few_distinct_and_complete(arch, problem):
    card = Card.from_arch(arch)

    def complete(config):
        return plan(problem, config, card).config

    configs = candidates.shortlist(problem, card, complete)
    assert configs[0] == complete(None)
    assert len(configs) == len(set(configs)) <= 31
    for config in configs + candidates.neighbours(configs[-1], problem, card, complete):
        config_rules.check(config, card)
        assert complete(config) == config
