"""Each planted bug is an error that names its line."""

import re

import jax
import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem._card import HOPPER, Card
from jax_gpumem._simulator import scheduler
from jax_gpumem._simulator.machine import Gpu
from tests.helpers import needs_cuda_tools

pytestmark = [needs_cuda_tools, pytest.mark.filterwarnings("ignore:(?s)NVRTC.*are serial")]

PRELUDE = """\
#include "gpumem/async_copy.cuh"
#include "gpumem/bulk_copy.cuh"
#include "gpumem/bulk_group.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/wgmma.cuh"
using namespace gpumem;
using Tile = OperandTile<Dtype::BF16, Major::K, 64>;

__global__ void buggy(int bug, const __grid_constant__ TensorMap image, const int* x, int* out) {
  __shared__ alignas(128) int row[128];
  __shared__ Tile tile;
  __shared__ Mbarrier landed;
  const int i = threadIdx.x;
  const u64 matrix = Tile::descriptor(shared_address(&tile), 0, 0);
  WgmmaAccumulator<8> sums;
  if (i == 0) landed.init(1);
  __syncthreads();
"""
MULTIPLY = """wgmma_fence();
    wgmma<Dtype::BF16, Major::K, Major::K>(sums, matrix, matrix, false);  // other
    wgmma_commit_group();"""
# By name: the code, in which comments mark the line at fault and any other party, and the finding.
BUGS = {
    "a bulk copy is not waited for": (
        """if (i == 0) cp_async_bulk_shared_cluster_global(row, x, sizeof(row), landed);  // other
        __syncthreads();
        out[i] = row[i];  // here""",
        r"a read of shared memory that a copy is still writing.*bulk_copy\.cuh:\d+",
    ),
    "only some threads wait for a copy": (
        """async_copy<4>(row + i, x + i);  // other
        async_copy_commit_group();
        if (i < 32) async_copy_wait_group<0>();
        __syncthreads();
        out[i] = row[127 - i];  // here""",
        "a copy is still writing",
    ),
    "another lane waits for a store": (
        """if (i == 0) cp_async_bulk_global_shared_cta(out, row, sizeof(row));  // other
        cp_async_bulk_commit_group();
        if (i == 1) cp_async_bulk_wait_group_read<0>();
        __syncthreads();
        row[i] = 0;  // here""",
        "a write to shared memory that a bulk copy is still reading",
    ),
    "a store is in flight at the exit": (
        "if (i == 0) cp_async_bulk_global_shared_cta(out, row, sizeof(row));  // other",
        "a warp exits with a bulk copy in flight",
    ),
    "wgmma's result is read early": (
        f"{MULTIPLY}\nout[i] = sums.values[0];  // here\nwgmma_wait_group<0>();",
        r"a register that wgmma is still writing.*wgmma\.cuh:\d+",
    ),
    "wgmma's operand is overwritten": (
        f"{MULTIPLY}\ntile.rows[i % 8][0] = 1;  // here\nwgmma_wait_group<0>();",
        "shared memory that wgmma is still reading",
    ),
    "no barrier before a read": (
        "row[i] = x[i];  // either\nout[i] = row[127 - i];  // either",
        "races with an earlier (read|write); a barrier is missing",
    ),
    "no barrier before a write": (
        """row[i] = x[i];
        __syncthreads();
        out[i] = row[i % 32];  // either
        if (i < 32) row[i] = -1;  // either""",
        "races with an earlier (read|write)",
    ),
    "too many bytes are expected": (
        """if (i == 0) landed.arrive_and_expect_bytes(sizeof(row));
        if (i == 0) cp_async_bulk_shared_cluster_global(row, x, 16, landed);
        landed.wait(0);  // here""",
        r"deadlock.*3 more wait for an mbarrier.* 0 of 1 arrivals and 496 bytes.*mbarrier\.cuh:\d+",
    ),
    "warps wait at different barriers": (
        'if (i < 32) asm volatile("bar.sync 1;");  // here\nelse __syncthreads();  // other',
        "deadlock.*barrier 1 of its block.*barrier 0 of its block",
    ),
    "a flag is never set": (
        "while (*static_cast<const volatile int*>(x) == 0) {}  // here",
        r"deadlock.*a change in input 1 \(int32\[128\]\)",
    ),
    "a read past the end": (
        "out[i] = x[i + 1];  // here",
        r"out of bounds: 4 bytes at offset 512 of input 1 .* thread \(127, 0, 0\)",
    ),
    "a write before the start": ("out[i - 1] = 0;  // here", "offset -4 of result 0"),
    "a write past shared memory": ("row[i * 1000] = 0;  // here", "out of bounds.* shared memory"),
    "a null pointer": ("out[i] = *reinterpret_cast<int*>(u64(*x));  // here", "address 0x0"),
    "a misaligned read": (
        "out[i] = *reinterpret_cast<const int*>(reinterpret_cast<const u8*>(x) + 2);  // here",
        "misaligned",
    ),
    "a write to an input": ("const_cast<int*>(x)[i] = 1;  // here", "read-only; .* an alias"),
    "an im2col load outside its corners": (
        """if (i == 0) cp_async_bulk_tensor_shared_cluster_global_im2col(row, image, landed, {0, -2, 0}, {0});  // here""",  # noqa: E501
        "outside its corners",
    ),
    "a thread is not in its mask": ("out[i] = __shfl_sync(1, i, 0);  // here", "its own mask"),
    "an assertion": ("assert(i != 70);  // here", r"`i != 70` failed.* thread \(70, 0, 0\)"),
    "a trap": ("__trap();  // here", "it ran trap"),
    "multimem": (
        'asm volatile("multimem.st.global.f32 [%0], %1;" :: "l"(out), "f"(0.f));  // here',
        "multimem.st.global.f32 needs the memory of several GPUs",
    ),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """One kernel has them all, so that it is compiled once."""
    cases = "".join(
        f'if (bug == {number}) {{\n{code}\nasm volatile("// {number}" ::: "memory");\n}}\n'
        for number, (code, _) in enumerate(BUGS.values())
    )
    path = tmp_path_factory.mktemp("faults") / "buggy.cu"
    path.write_text(f"{PRELUDE}{cases}}}\n")
    return path


def run(source, name):
    x = np.zeros(128, np.int32)
    image = gm.TensorMap.im2col(x.reshape(1, 32, 4), pixels=8, channels=4, window=(1,))
    return gm.cuda_kernel(source, out_shape=x, grid=1, block=128)(list(BUGS).index(name), image, x)


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_names_its_lines(interpreted, source, name):
    code, finding = BUGS[name]
    with pytest.raises(gm.KernelError, match=f"(?s)^buggy: .*{finding}") as caught:
        run(source, name)
    lines = source.read_text().splitlines()
    numbers = re.findall(rf" at\n  {re.escape(str(source))}:(\d+)", str(caught.value))
    named = [lines[int(number) - 1].strip() for number in numbers]
    marked = [line.strip() for line in code.splitlines() if "  // " in line]
    assert set(marked) <= set(named)
    assert "// here" not in code or named[0].endswith("// here")


def test_under_jit_the_error_leaves_the_block_as_it_does_eagerly(source):
    errors = []
    for transform in (jax.jit, lambda f: f):
        with pytest.raises(gm.KernelError) as caught, gm.options(interpret=True):
            transform(lambda: run(source, "a read past the end"))().block_until_ready()
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    ("statement", "finding"),
    [
        ("vadd.u32.u32.u32 %r0, %r1, %r1", "lacks the instruction vadd.u32.u32.u32"),
        ("cvt.rs.f16.f32 %r0, %r1", r"lacks the modifier \.rs of cvt.rs.f16.f32"),
        ("mov.u32 %r0, %pm0", "%pm0 was never declared, or is a special register"),
        ("mov.u32 %r0, %r2", "%r2 was never declared"),
        ("{ .reg .b32 inner; } mov.u32 inner, %r0", "inner was never declared"),
        ("call.uni free, ()", "lacks the function free"),
    ],
)
def test_what_the_simulator_lacks_is_named(statement, finding):
    program = scheduler.load(f".entry f() {{ .reg .b32 %r<2>; {statement}; }}", "f")
    sizes = dict.fromkeys(("grid", "block", "cluster"), (1, 1, 1))
    with pytest.raises(gm.KernelError, match=finding):
        scheduler.run(
            Gpu(program, Card(HOPPER), shared_bytes=0, parameters=[], buffers=[], **sizes)
        )


@pytest.mark.parametrize(
    ("keywords", "finding"),
    [
        ({"block": 128}, "128 threads, but __launch_bounds__ allow 64"),
        ({"grid": 3}, r"grid \(3, 1, 1\) is not a multiple of its cluster \(2, 1, 1\)"),
        ({"shared_bytes": 227 * 1024}, "4096 of static"),
    ],
)
def test_a_launch_that_the_card_would_refuse(interpreted, keywords, finding):
    source = """__global__ __launch_bounds__(64) __cluster_dims__(2) void f(int* out) {
      __shared__ volatile int row[1024];
      *out = row[threadIdx.x];
    }"""
    with pytest.raises((gm.KernelError, ValueError), match=finding):
        gm.cuda_kernel(source, out_shape=np.int32([0]), **{"grid": 2, "block": 1} | keywords)()
