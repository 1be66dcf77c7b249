"""From a user's text and files to a cubin."""

import codecs
import inspect
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from tests.helpers import (
    F32,
    ROOT,
    assert_same,
    integers,
    launches_in,
    lower_for_hopper,
    needs_cuda_tools,
    spec,
)

pytestmark = needs_cuda_tools

OUT = spec(4, dtype=F32)
MAIN = """\
#include "parts/value.cuh"
#include "parts/value.cuh"
#define STORE(p) \\
  *p = kValue
__global__ void f(float* y) { STORE(y); }  // na\u00efve \u4e2d\u6587
"""
WARP_PRODUCT = """
#include <cooperative_groups.h>
#include <mma.h>
namespace cg = cooperative_groups;
using namespace nvcuda::wmma;
__global__ void square(const half* x, float* y) {
  const auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  fragment<matrix_a, 16, 16, 16, half, row_major> a;
  fragment<matrix_b, 16, 16, 16, half, row_major> b;
  fragment<accumulator, 16, 16, 16, float> sum;
  fill_fragment(sum, warp.shfl(float(warp.thread_rank()), 31));
  load_matrix_sync(a, x, 16);
  load_matrix_sync(b, x, 16);
  mma_sync(sum, a, b, sum);
  store_matrix_sync(y, sum, 16, mem_row_major);
}
"""


def kernel(source, name=None, **keywords):
    return gm.cuda_kernel(source, name, out_shape=OUT, grid=1, block=1, **keywords)


def write_project(folder, encode=str.encode, value="1234.5f"):
    (folder / "parts").mkdir(parents=True, exist_ok=True)
    (folder / "main.cu").write_bytes(encode(MAIN))
    (folder / "parts/value.cuh").write_bytes(encode('#pragma once\n#include "deep.cuh"\n'))
    (folder / "parts/deep.cuh").write_bytes(encode(f"constexpr float kValue = {value};"))
    return folder / "main.cu"


def holds(launch, value):
    return np.float32(value).tobytes() in launch.cubin


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("cp1252", errors="replace"),
    ],
    ids=["byte-order mark", "CRLF", "CR", "Windows-1252"],
)
def test_files_as_editors_save_them_compile_like_clean_ones(launch_of, tmp_path, encode):
    folder = tmp_path / 'my "k\u00e9rnels" #1'
    clean = launch_of(kernel(write_project(folder)))
    assert holds(clean, 1234.5)
    assert launch_of(kernel(str(write_project(folder, encode)))).cubin == clean.cubin


@pytest.mark.parametrize("name", ["main.cu", "parts/deep.cuh"])
def test_a_file_in_utf_16_is_named(launch_of, tmp_path, name):
    main, file = write_project(tmp_path), tmp_path / name
    file.write_bytes(file.read_text().encode("utf-16"))
    with pytest.raises(ValueError, match=f"{re.escape(str(file))} has NUL bytes, as UTF-16"):
        launch_of(kernel(main))


def test_the_working_directory_is_not_searched(launch_of, tmp_path, monkeypatch):
    write_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    source = """
    #include "parts/value.cuh"
    __global__ void f(float* y) { *y = kValue; }"""
    with pytest.raises(gm.CompileError, match=r'open source file "parts/value\.cuh"'):
        launch_of(kernel(source))


def test_include_dirs_and_headers_of_the_same_name(launch_of, tmp_path):
    write_project(tmp_path)
    (tmp_path / "deep.cuh").write_text("constexpr float kMore = 2;")
    source = """
    #include <deep.cuh>
    #include "parts/value.cuh"
    #include "gpumem/common.cuh"
    #include "gpumem/warp.cuh"
    __global__ void f(float* y) { y[gpumem::lane_index()] = kValue + kMore; }"""
    assert holds(launch_of(kernel(source, include_dirs=[tmp_path, gm.include_dir()])), 1236.5)


@pytest.mark.filterwarnings("error:NVRTC")
def test_cuda_s_headers_and_the_usual_standard_ones(launch_of):
    headers = ["cuda_bf16.h", "cuda_fp16.h", "cuda_runtime.h", "cstdint", "stdint.h", "cstdio"]
    headers += ["cstddef", "math.h", "cfloat"]
    source = "".join(f"#include <{header}>\n" for header in headers) + (
        "#if __has_include(<cuda/std/cstdint>)\n#include <cuda/std/cstdint>\n#endif\n"
        "static_assert(sizeof(std::uint64_t) == 8 && int8_t(-1) < 0);\n"
        "static_assert(INT32_MIN < 0 && UINT64_MAX == ~std::size_t{0} && INFINITY > FLT_MAX);\n"
        "__global__ void f(float* y) { *y = __bfloat162float(__float2bfloat16(1026.0f)); }"
    )
    assert launch_of(kernel(source)).kernel == "_Z1fPf"


@pytest.mark.filterwarnings("error:NVRTC")
def test_cooperative_groups_and_wmma(launch_of):
    product = gm.cuda_kernel(WARP_PRODUCT, out_shape=spec(16, 16, dtype=F32), grid=1, block=32)
    assert launch_of(product, spec(16, 16, dtype=jnp.float16)).block == (32, 1, 1)


@pytest.mark.gpu
def test_values_from_cooperative_groups_and_wmma():
    x = integers((16, 16), np.float16)
    product = gm.cuda_kernel(WARP_PRODUCT, out_shape=spec(16, 16, dtype=F32), grid=1, block=32)
    assert_same(product(x), x.astype(F32) @ x.astype(F32) + 31)


def test_errors_point_at_the_file_and_line(launch_of, tmp_path):
    main = write_project(tmp_path / "a b", lambda text: text.encode("utf-8-sig"), value="\n\noops")
    where = re.escape(f"{main.parent / 'parts/deep.cuh'}(3)")
    with pytest.raises(gm.CompileError, match=rf'{where}: error: identifier "oops"'):
        launch_of(kernel(main, constants={"A": 1, "B": 2}))
    main.write_text("\n__global__ void f(float* y) {\n  if (y) {\n}\n")
    with pytest.raises(gm.CompileError, match=re.escape(f"{main}(2)")):
        launch_of(kernel(main))


def test_errors_in_a_string_point_at_the_python_file(launch_of):
    line = inspect.currentframe().f_lineno + 3
    source = """
    __global__ void f(float* y) {
      *y = oops;
    }"""
    with pytest.raises(gm.CompileError, match=re.escape(f"{Path(__file__)}({line}): error")):
        launch_of(kernel(source))
    with pytest.raises(gm.CompileError, match=r"<string>\(3\): error"):
        launch_of(kernel(source.replace("oops", "built")))


def test_the_compiler_s_warnings_are_shown(launch_of):
    with pytest.warns(UserWarning, match='variable "forgotten" was declared but never referenced'):
        launch_of(kernel("__global__ void f(float* y) { int forgotten; *y = 1; }"))


@pytest.mark.parametrize(
    ("source", "name", "symbol"),
    [
        ('extern "C" __global__ void plain(float*) {}', None, "plain"),
        ("__global__ void __launch_bounds__((1 + 1), 1)\nf(float*) {}", None, "_Z1fPf"),
        ("__launch_bounds__(1) __global__ void f(float*) {} // __global__ g(", None, "_Z1fPf"),
        ("__global__ void f(float*);\n__global__ void f(float*) {}", None, "_Z1fPf"),
        ("__global__ void f(float*) {}\n__global__ void g(float*) {}", "g", "_Z1gPf"),
        ("namespace n { template <class T> __global__ void f(T*) {} }", "n::f<float>", "_ZN1n1fI"),
    ],
)
def test_finding_the_kernel(launch_of, source, name, symbol):
    assert launch_of(kernel(source, name)).kernel.startswith(symbol)


def test_constants(launch_of):
    source = """
    #include "gpumem/tile_copier.cuh"
    #include "gpumem/options.cuh"
    #include <cuda_bf16.h>
    #ifndef DEFAULTED
    #define DEFAULTED 1
    #endif
    static_assert(P == -3 && FLAG && HUGE_ == ~0ULL && DEFAULTED == 7 && WIDE == 0.1 && F == 0.1f);
    static_assert(sizeof(T) == 2 && sizeof(I) == 8 && int(OP) == 5 && LOW < -1e38f);
    __global__ void f(float* y) { *y = float(T(NOT)) + LOW; }"""
    constants = {"P": -3, "FLAG": True, "HUGE_": 2**64 - 1, "DEFAULTED": np.int64(7), "F": 0.1}
    constants |= {"WIDE": np.float64(0.1), "T": jnp.bfloat16, "I": np.dtype("int64")}
    constants |= {"OP": "gpumem::ReduceOp::XOR", "LOW": -np.inf, "NOT": np.nan}
    launch_of(kernel(source, constants=constants))
    with pytest.raises(gm.CompileError, match="static assertion failed"):
        launch_of(kernel(source, constants=constants | {"DEFAULTED": 8}))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("#define BIG (X > 64)\n#if !BIG\n#error\n#endif", 128),
        ("#if defined(__CUDA_ARCH__) && \\\n  X < 64\n#error\n#endif", 128),
        ("#ifndef X\n#define X float\n#endif\nstatic_assert(sizeof(X) == 2);", np.int16),
        ("static_assert(X * X == 1LL << 32);", np.int64(65536)),
    ],
)
def test_no_constant_is_quietly_lost(launch_of, text, value):
    launch_of(kernel(f"{text}\n{ONE}", constants={"X": value}))


ONE = "__global__ void f(float*) {}"


@pytest.mark.parametrize(
    ("source", "keywords", "error", "message"),
    [
        ("absent.cu", {}, FileNotFoundError, "absent.cu"),
        ("", {}, ValueError, "source is empty"),
        (" \n", {}, ValueError, "source is empty"),
        (ROOT, {}, IsADirectoryError, "source must be .* is a folder"),
        (ONE, {"include_dirs": None}, TypeError, "include_dirs must be the paths .* got None"),
        (ONE, {"constants": [1]}, TypeError, r"constants must be a mapping, .* got \[1\]"),
        (ONE, {"constants": {"T": np.floating}}, TypeError, "constant T .* not one dtype"),
        (ONE, {"constants": {"F": 1e39}}, ValueError, "constant F is 1e.39, too large"),
        (b"bytes", {}, TypeError, "CUDA code or a path; got bytes"),
        ("void f() {}", {}, ValueError, "no __global__ function"),
        (ONE + ONE.replace(" f", " g"), {}, ValueError, "the kernels f, g; say which"),
        (ONE, {"name": "g"}, gm.CompileError, r'name of the kernel>.*"g" is undefined'),
        (ONE, {"name": ""}, TypeError, "name must be"),
        (ONE, {"include_dirs": ["absent"]}, NotADirectoryError, "absent, which is not a folder"),
        ('#include "absent.cuh"\n' + ONE, {}, gm.CompileError, 'open source file "absent.cuh"'),
        (ONE, {"constants": {"a b": 1}}, ValueError, "'a b', which is not a C.. identifier"),
        (ONE, {"constants": {"N": [1]}}, TypeError, r"constant N must be .* got \[1\]"),
        (ONE, {"constants": {"N": 2**64}}, TypeError, "at most 64 bits"),
        (ONE, {"constants": {"T": np.complex64}}, TypeError, "complex64, which has no C.. type"),
        (ONE, {"constants": {"int": 1}}, gm.CompileError, "<constant int>"),
    ],
)
def test_bad_input(launch_of, source, keywords, error, message):
    with pytest.raises(error, match=message):
        launch_of(kernel(source, **keywords))


def test_include_dir_holds_the_library():
    assert (gm.include_dir() / "gpumem/tensor_copy.cuh").is_file()


def test_the_manual_s_example_compiles():
    page = (ROOT / "docs/cuda_kernel.md").read_text()
    (code,) = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    names = {}
    exec(code, names)
    assert launches_in(lower_for_hopper(lambda x: names["scale"](x, 2), OUT)) == 1
