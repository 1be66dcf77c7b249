"""The kernels' machine code, read without a GPU."""

import re

import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem._cuda import compiler
from tests.cuda_tools import disassembled
from tests.helpers import BF16, F16, F32, lower_for_hopper, needs_cuda_tools, spec

pytestmark = [needs_cuda_tools, pytest.mark.slow]

IDS = spec(5000, dtype=np.int32)


@pytest.fixture
def sass_of(built, tmp_path, x64):
    """The code of each kernel that a function launches, by name, which has no spills."""

    def build(fn, *args):
        built.clear()
        with gm.options(implementation="cuda"):
            lower_for_hopper(lambda *args: fn(*args), *args)
        return {
            kernel.symbol.removeprefix("gpumem_"): disassembled(kernel.cubin, tmp_path).sass
            for kernel in built
        }

    return build


def accesses(sass):
    """The 16-byte loads and stores of global memory, in order."""
    return "".join(letter for letter in re.findall(r"\b([LS])[DT]G\.E\.128", sass))


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("copy", lambda x, i: gm.copy(x)),
        ("permute", lambda x, i: gm.transpose(x, (1, 0, 2))),
        ("take", lambda x, i: gm.take(x, i, 0)),
    ],
)
def test_movers_issue_every_load_before_a_store(sass_of, name, fn):
    assert accesses(sass_of(fn, spec(9, 9, 64), IDS)[name]) == "LLSS"


@pytest.mark.parametrize("dtype", [np.int8, BF16, F32, np.float64, np.complex128])
def test_transposes_copy_asynchronously_and_store_whole_vectors(sass_of, dtype):
    sass = sass_of(gm.transpose, spec(256, 256, dtype=dtype))["transpose"]
    assert "LDGSTS.E.BYPASS.LTC128B.128" in sass
    assert set(re.findall(r"\bSTG\S*", sass)) == {"STG.E.128"}


@pytest.mark.parametrize(
    ("dtype", "width"), [(BF16, 64), (F16, 3), (F32, 64), (np.int8, 64), (np.float64, 64)]
)
def test_segment_sum_has_no_atomics(sass_of, dtype, width):
    kernels = sass_of(lambda x, i: gm.segment_sum(x, i, 9), spec(5000, width, dtype=dtype), IDS)
    assert list(kernels) == ["find_segments", "fold_nodes", "fold_segments"]
    assert not re.search(r"\b(ATOM|RED)|UBLKRED", "".join(kernels.values()))


@pytest.mark.parametrize(
    ("op", "dtype", "suffix"),
    [("add", F32, "ADD.F32"), ("min", np.int64, "MIN.S64"), ("xor", np.uint8, "XOR")],
)
def test_scatter_fences_its_combined_rows_before_the_bulk_reduction(sass_of, op, dtype, suffix):
    x = spec(5000, 64, dtype=dtype)
    sass = sass_of(lambda x, i: gm.scatter_reduce(x, i, x, op), x, IDS)["bulk_scatter"]
    assert f"UBLKRED.G.S.{suffix}" in sass
    steps = re.findall(r"STS\.128|FENCE.VIEW.ASYNC|UBLKRED", sass)
    assert steps[steps.index("UBLKRED") - 2 :][:2] == ["STS.128", "FENCE.VIEW.ASYNC"]


def test_one_cubin_serves_every_size(monkeypatch):
    sources, real = set(), compiler.compile_cached
    monkeypatch.setattr(compiler, "compile_cached", lambda *args: sources.add(args) or real(*args))

    def every_op(x, i):
        return gm.copy(x), gm.transpose(x), gm.take(x, i, 0), gm.scatter_reduce(x, i, x, "add")

    with gm.options(implementation="cuda"):
        for rows, width in ((40, 24), (2**20, 2**12 + 4)):
            lower_for_hopper(every_op, spec(rows, width, dtype=F32), spec(rows, dtype=np.int32))
    assert len(sources) == 4
