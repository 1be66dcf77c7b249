"""The ragged kernel for older cards, simulated as sm_80 or on the card."""

import functools

import jax
import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem._card import Card
from jax_gpumem._cuda import nvrtc
from jax_gpumem._ops.ragged.forms import Form
from jax_gpumem._ops.ragged.op import RAGGED
from tests.cuda_tools import disassembled
from tests.gemm.test_values import for_its_own_card, mma_sync
from tests.gemm_kernels import compiled, planned
from tests.helpers import BF16, F16, F32, assert_same, into_poison, needs_cuda_tools, spec
from tests.ragged import checks, reference
from tests.ragged.checks import LARGEST
from tests.simulator.in_jax import only_without_a_gpu

pytestmark = needs_cuda_tools

# One warp, and then four.
SMALLEST, SMALL = mma_sync(16, 64, stages=2), mma_sync(32, 128, stages=3)


@pytest.fixture
def on_ampere(place):
    with for_its_own_card(place, SMALL):
        yield


def test_hostile_sizes_empty_groups_and_odd_sides(on_ampere):
    checks.check((100, 67, 21), [3, 0, -LARGEST, 70, LARGEST, LARGEST, 9], SMALLEST)


def test_sizes_beyond_the_first_32_and_rows_left_over(on_ampere):
    checks.check((60, 8, 8), [3, *[0] * 31, 20], SMALLEST)


@pytest.mark.slow
def test_gathered_rows(on_ampere):
    checks.check_gathered((150, 24, 136), [3, 0, 135], SMALLEST)


@pytest.mark.slow
def test_summed_rows(on_ampere):
    checks.check_summed((90, 141, 24), [70, 0, 9], SMALL)


@pytest.mark.slow
def test_float32_groups_start_and_end_within_a_vector(on_ampere):
    checks.check((130, 9, 41), [33, 2, 0, 1, 85], SMALL, F32)


@pytest.mark.slow
def test_a_gate_s_gradient_is_one_product_of_two_terms(on_ampere):
    checks.check_gate_gradient((60, 72, 24), [5, 0, 40], SMALLEST)


@pytest.mark.slow
def test_epilogues_and_gates(on_ampere):
    checks.check_fused((60, 72, 72), [5, 0, 40], SMALLEST, gathers=True)


def test_real_numbers_are_rounded_once_and_alike_on_every_run(on_ampere):
    random, sizes = np.random.default_rng(0), np.int32([7, 130])
    x, w, g = (random.normal(size=x).astype(BF16) for x in ((140, 136), (2, 136, 24), (140, 24)))
    product = functools.partial(gm.ragged_dot, config=SMALLEST)
    step = jax.jit(functools.partial(checks.forward_and_backward, product))
    exact = reference.forward_and_backward(*(a.astype(np.float64) for a in (x, w, g)), sizes)
    for found, again, expected in zip(*(step(x, w, g, sizes) for _ in "12"), exact, strict=True):
        np.testing.assert_array_equal(found, again)
        np.testing.assert_allclose(found.astype(F32), expected, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize(
    "place", [pytest.param("on the card", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("check", [checks.check, checks.check_gathered, checks.check_summed])
@pytest.mark.parametrize(
    ("groups", "dtype", "tile"),
    [(2, BF16, (128, 256)), (1024, BF16, (16, 128)), (33, F32, (128, 128)), (33, F16, (64, 64))],
    ids=str,
)
def test_many_tiles_and_groups(place, check, groups, dtype, tile):
    rng = np.random.default_rng(groups)
    sizes = rng.multinomial(8900, rng.dirichlet([0.5] * groups))
    check((9000, 384, 384), sizes, mma_sync(*tile), dtype)


@pytest.mark.slow
@only_without_a_gpu
@pytest.mark.parametrize("place", ["simulated"], indirect=True)
def test_a_tile_stores_nothing_over_the_next_group(on_ampere, edit_header):
    """The simulator runs CTAs in order, which would mend that. So they take the tiles backwards."""
    x, w, g, sizes = checks.plain_arguments((40, 8, 8), [9, 7, 9])
    expected = reference.forward_and_backward(x, w, g, sizes)[0]

    def check():
        found = into_poison(lambda *xs: gm.ragged_dot(*xs, config=SMALLEST), x, w, sizes)
        assert_same(found, expected)

    edit_header("ragged_scheduler.cuh", "block = blockIdx.x", "block = gridDim.x - 1 - blockIdx.x")
    check()
    edit_header("mma_sync_gemm.cuh", "Operands::end_row(shape, tile)", "shape.m")
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        check()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "text", "tile_n"),
    [("sm_80", "tk,gkn->rn", 256), ("sm_89", "rk,gnk->rn", 128), ("sm_120a", "tm,rn->gmn", 128)],
)
def test_the_largest_tiles_fit_the_card_and_spill_nothing(arch, text, tile_n, tmp_path):
    if arch == "sm_120a" and nvrtc.version() < (13, 1):
        pytest.xfail("ptxas 13.0 spills two words")
    gemm = planned(text, arch=arch, tile_n=tile_n, cluster_m=1, mma_sync=True)
    sass = disassembled(compiled(gemm).cubin, tmp_path).sass
    assert sass.count("HMMA.16816.F32.BF16") == 4 * 32
    assert "LDGSTS.E.BYPASS" in sass
    assert gemm._shared_bytes <= gemm.card.shared_bytes


def explain_one(arch, lhs, rhs, groups, **keywords):
    numbers = (Form.ROWS if len(rhs) == 3 else Form.DEPTH).dimension_numbers
    keywords["ragged_dot_dimension_numbers"] = numbers
    product = functools.partial(gm.ragged_dot_general, **keywords)
    with gm.options(arch=arch):
        (entry,) = gm.explain(product, spec(*lhs), spec(*rhs), spec(groups, dtype=np.int32))
    return entry


LONG = (16384, 4096), (8, 4096, 14336), 8


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_it_is_chosen_only_by_name(arch):
    default = explain_one(arch, *LONG, config=SMALL)
    assert (default.implementation, "only by name" in default.reason) == ("xla", True)
    assert explain_one(arch, *LONG, config=SMALL, implementation="cuda").config == SMALL


@pytest.mark.parametrize(
    ("arch", "shapes", "tile"),
    [
        ("sm_80", LONG, (128, 256)),
        ("sm_89", LONG, (128, 128)),
        ("sm_120a", ((32768, 2048), (32768, 2048), 32), (128, 128)),
        ("sm_80", ((512, 2048), (128, 2048, 1536), 128), (16, 128)),
        ("sm_80", ((16384, 4096), (1, 4096, 4096), 1), None),
        ("sm_80", ((64, 128), (3, 128, 128), 3), None),
    ],
)
def test_the_default_where_the_kernels_have_run(monkeypatch, arch, shapes, tile):
    monkeypatch.setattr(RAGGED, "measured_on", (Card.from_arch(arch).compute_capability,))
    config = explain_one(arch, *shapes).config
    assert (config and (config.tile_m, config.tile_n)) == tile
