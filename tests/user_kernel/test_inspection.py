"""Options for the compiler, and what it says of a kernel."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_gpumem as gm
from jax_gpumem._cuda import nvrtc
from jax_gpumem._ops.user_kernel import revision
from tests.helpers import F32, absent_cards, needs_cuda_tools, spec

pytestmark = [needs_cuda_tools, pytest.mark.filterwarnings("error::UserWarning")]

X = spec(64, dtype=F32)
REVERSE = """
__global__ void reverse(const volatile float* x, volatile float* y) {
  __shared__ volatile float tile[100];
  float kept[50];
  for (int i = 0; i < 50; ++i) kept[i] = x[i];
  for (int i = 0; i < 50; ++i) y[i] = kept[49 - i] + tile[i];
}"""
# The sums are read before the first product has been awaited.
SERIALISED = """
#include "gpumem/wgmma.cuh"
using namespace gpumem;
__global__ void f(const u64* x, float* y) {
  WgmmaAccumulator<8> sums{};
  wgmma_fence();
  wgmma<Dtype::BF16, Major::K, Major::K>(sums, x[0], x[1], true);
  y[0] = sums.values[0];
  wgmma<Dtype::BF16, Major::K, Major::K>(sums, x[2], x[3], true);
  wgmma_commit_group();
  wgmma_wait_group<0>();
  y[1] = sums.values[1];
}"""


def report_on(source, *options, x=X, **keywords):
    kernel = gm.cuda_kernel(
        source, out_shape=X, grid=3, block=32, compiler_options=options, **keywords
    )
    (report,) = gm.inspect_kernels(kernel, x)
    return report


def test_a_report_has_the_launch_and_the_resources():
    report = report_on(REVERSE, shared_bytes=48)
    assert 50 < report.registers < 100
    assert str(report).splitlines() == [
        "_Z7reversePVKfPVf: grid (3, 1, 1), block (32, 1, 1), cluster (1, 1, 1)",
        f"    {report.registers} registers, 0 bytes of stack; spills store 0 bytes and load 0",
        "    shared memory: 400 bytes static, 48 dynamic",
    ]
    assert report.cubin.startswith(b"\x7fELF")
    assert ".target sm_90a" in report.ptx
    with gm.options(arch="sm_80"):
        assert ".target sm_80" in report_on(REVERSE).ptx


@pytest.mark.parametrize(
    ("source", "options", "x", "message"),
    [
        (REVERSE, ["--maxrregcount=32"], X, r"reverse spills .* With 32 registers .* stores [1-9]"),
        (SERIALISED, [], spec(32, dtype=np.uint64), "instructions are serialized"),
        (REVERSE.replace("float kept", "int unused; float kept"), [], X, '"unused" was declared'),
        (
            REVERSE.replace("void", "void __launch_bounds__(32, 1)"),
            ["--maxrregcount=32"],
            X,
            "Overriding global maxrregcount 32",
        ),
    ],
    ids=["spill", "serialised", "unused", "ignored cap"],
)
def test_a_warning_comes_from_the_cache_too(source, options, x, message, monkeypatch):
    reports = []
    for _ in range(2):
        revision._latest.cache_clear()
        with pytest.warns(UserWarning, match=message), jax.enable_x64(True):
            reports.append(report_on(source, *options, x=x))
        monkeypatch.setattr(nvrtc, "compile_cubin", None)
    assert reports[0] == reports[1]
    assert reports[0].spill_load_bytes or re.search(message, str(reports[0]))


def test_options_reach_the_compiler_and_the_preprocessor():
    source = """__global__ void f(const float* x, float* y) {
    #ifdef DIVISOR
      *y = *x / DIVISOR;
    #endif
    }"""
    assert "div." not in report_on(source).ptx
    assert "div.rn.f32" in report_on(source, "-DDIVISOR=x[1]").ptx
    assert "div.approx.ftz.f32" in report_on(source, "-DDIVISOR=x[1]", "--use_fast_math").ptx


def test_line_information_names_the_user_s_line(tmp_path):
    (path := tmp_path / "mine.cu").write_text(REVERSE)
    assert ".loc" not in report_on(path).ptx
    report = report_on(path, "--generate-line-info")
    assert re.search(rf'\.file\s+1 "{path}"', report.ptx)
    assert re.search(r"\.loc\s+1 5 \d+\s+ld.volatile.global", report.ptx)
    assert b".debug_line" in report.cubin


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ("--use_fast_math", TypeError, "must be a list of NVRTC's options"),
        ([64], TypeError, "must be a list of NVRTC's options"),
        (["-arch=sm_80"], ValueError, r"'-arch=sm_80': the card decides it.*options\(arch"),
        (["-I/somewhere"], ValueError, "list the folder in include_dirs"),
        (["--std=c++17"], ValueError, "always compiled as C"),
        (["-dlto"], ValueError, "never linked"),
        (["--fast"], gm.CompileError, "unrecognized option --fast"),
        (["--maxrregcount=many"], gm.CompileError, "maxrregcount.* expects an integer"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    keywords = {"out_shape": X, "grid": 1, "block": 1, "compiler_options": options}
    with pytest.raises(error, match=message):
        gm.inspect_kernels(gm.cuda_kernel(REVERSE, **keywords), X)


@jax.jit
def transposed(x):
    return gm.transpose(x, implementation="cuda")


def test_our_own_kernels_are_listed_once_each_and_can_have_line_information(monkeypatch):
    def model(x, *, y):
        return transposed(x), transposed(x + 1), transposed(y), x @ x

    for _ in range(2):  # The second time, JAX has traced it all before.
        small, large = gm.inspect_kernels(model, spec(256, 256), y=spec(1024, 1024))
        assert "transpose" in small.name
        assert small.grid < large.grid
        assert ".loc" not in small.ptx
    monkeypatch.setenv("JAX_GPUMEM_LINE_INFO", "1")
    assert "movement/transpose.cuh" in gm.inspect_kernels(transposed, spec(256, 256))[0].ptx
    monkeypatch.setenv("JAX_GPUMEM_LINE_INFO", "yes")
    with pytest.raises(ValueError, match="JAX_GPUMEM_LINE_INFO must be 0 or 1; got 'yes'"):
        gm.inspect_kernels(transposed, spec(256, 256))
    assert str(gm.inspect_kernels(abs, X)) == "no CUDA kernels of jax_gpumem's"


def test_kernels_that_xla_has_yet_to_place_are_not_left_out_silently():
    mesh = jax.sharding.Mesh(np.array(absent_cards(9, 2)), "x")
    x = spec(256, 256).update(sharding=NamedSharding(mesh, P("x")))
    with pytest.warns(UserWarning, match="leaves out the ops on Auto mesh axes"):
        gm.inspect_kernels(transposed, x)
