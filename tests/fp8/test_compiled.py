"""What the fp8 ops compile to, for a card that need not be there."""

import re

import jax
import pytest

import jax_gpumem as gm
from jax_gpumem.bench._families import FAMILIES, parse
from tests.cuda_tools import disassembled
from tests.fp8.reference import E4M3, E5M2, STRIP
from tests.helpers import BF16, F32, needs_cuda_tools, spec

pytestmark = needs_cuda_tools


@pytest.fixture
def sass_of(built, tmp_path):
    """That of the one kernel, which has no spills."""

    def build(arch, fn, *arguments):
        with gm.options(arch=arch, implementation="cuda"):
            jax.jit(fn).trace(*arguments).lower(lowering_platforms=("cuda",))
        (kernel,) = built
        return disassembled(kernel.cubin, tmp_path).sass

    return build


def product(a, b, a_scales, b_scales):
    return gm.scaled_matmul(a, b, a_scales, b_scales, BF16, config=gm.GemmConfig())


OPERANDS = spec(4096, 4096, dtype=E4M3), spec(4096, 4096, dtype=E5M2)


@pytest.mark.parametrize("rhs_rows", [32, 4096])
def test_hopper_adds_each_block_of_k_in_float32(sass_of, rhs_rows):
    scales = spec(4096, 32, dtype=F32), spec(rhs_rows, 32, dtype=F32)
    sass = sass_of("sm_90a", product, *OPERANDS, *scales)
    # The loop for extreme scales multiplies 64 columns at a time.
    loop = sass[sass.index("QGMMA") : sass.index("QGMMA.64x64")]
    assert re.findall(r"QGMMA\S*", loop) == ["QGMMA.64x128x32.F32.E4M3.E5M2"] * 8
    assert len(re.findall(r"QGMMA.*gsb0", loop)) == 2
    assert loop.count("FFMA") == 128


def test_blackwell_multiplies_in_pairs(sass_of):
    sass = sass_of("sm_100a", product, *OPERANDS, spec(dtype=F32), spec(4096, 1, dtype=F32))
    assert re.findall(r"UTC.MMA\S*", sass) == ["UTCQMMA.2CTA"] * 4


def test_quantize_reads_a_transpose_once_and_in_vectors(sass_of):
    sass = sass_of("sm_90a", lambda x: gm.quantize(x.T, STRIP), spec(4096, 4096))
    assert re.findall(r"LDG\S*", sass) == ["LDG.E.128"] * 8
    assert sass.count("STG.E.64") == 8


@pytest.mark.parametrize("case", FAMILIES["fp8"] + FAMILIES["quantize"], ids=str)
def test_the_benchmark_reads_its_rows_names(case):
    assert parse(str(case)) == case
