"""What the kernel's own code shows to be wrong with a call, before any launch."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from tests.helpers import BF16, F16, F32, needs_cuda_tools, spec

pytestmark = [needs_cuda_tools, pytest.mark.filterwarnings("error::UserWarning")]

PARTS = """
#include "gpumem/load_ab.cuh"
#include "gpumem/tile_store.cuh"
using namespace gpumem;
#define MAP const __grid_constant__ TensorMap

template <u32 Rows, u32 BatchAxes = 0>
GPUMEM_DEVICE void load_rows(const TensorMap& map) {
  using Tile = OperandTile<Dtype::BF16, Major::K, Rows>;
  __shared__ Tile tile;
  __shared__ Mbarrier full;
  const TmaTileLoader<Operand::A, Tile, ClusterGrid<1, 1>, BatchAxes> loader(map);
  if (elect_one_sync()) loader.load(tile, full, WorkTile{}, 0);
}
"""
ROLES = """
__global__ void f(u32 n, MAP x, MAP y) {
  if (warp_index() == 1) return load_rows<32, 1>(x);
  __shared__ Mbarrier full;
  for (u32 i = 0; i < n; ++i) full.wait(i % 2);
  using Store = TmaChunkStore<Dtype::F32, 1, 0>;
  __shared__ Store::Staging staging;
  Store(y, n, n, staging).store({}, WorkTile{}, 0, 0);
}"""


def mapped(box, dtype=BF16, swizzle=128, **keywords):
    return gm.TensorMap(np.zeros((64,) * len(box), dtype), box, swizzle=swizzle, **keywords)


X, Y = mapped((1, 32, 64)), mapped((16, 32), F32)


@pytest.fixture
def lower(launch_of):
    def run(source, *args, out=None, **keywords):
        out_shape = out or spec(1, dtype=F32)
        kernel = gm.cuda_kernel(source, out_shape=out_shape, grid=1, block=64, **keywords)
        return launch_of(lambda: kernel(*args))

    return run


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (
            mapped((32, 64)),
            Y,
            "argument 1 .* a TmaTileLoader, which needs rank 3, and it has rank 2",
        ),
        (mapped((1, 64, 64)), Y, r"a box of \(1, 32, 64\), and it has \(1, 64, 64\)"),
        (mapped((1, 64, 32)), Y, r"a box of \(1, 32, 64\), and it has \(1, 64, 32\)"),
        (mapped((1, 32, 64), swizzle=0), Y, "swizzle=128, and it has swizzle=0"),
        (mapped((1, 32, 64), F16), Y, "bfloat16, or its bits as integers, and it has float16"),
        (mapped((1, 32, 32), F32), Y, "2-byte elements, and it has float32"),
        (gm.TensorMap.im2col(X.array, pixels=32, channels=64, window=1), Y, "is an im2col map"),
        (X, mapped((32, 32), F32), r"result 0 .* a TmaChunkStore, which needs a box of \(16, 32\)"),
        (X, mapped((16, 64)), "result 0 .* 4-byte elements, and it has bfloat16"),
    ],
)
def test_a_map_that_disagrees_with_its_taker_is_refused(lower, x, y, message):
    with pytest.raises(ValueError, match=message):
        lower(PARTS + ROLES, 1, x, out=y)


@pytest.mark.parametrize(
    "x",
    [
        X,
        mapped((1, 32, 64), jnp.uint16),
        mapped((2, 16, 64)),
        mapped((1, 64, 64), steps=(1, 2, 1)),
    ],
)
def test_any_map_that_fills_the_tile_is_taken_and_the_cubin_has_no_markers(lower, x):
    assert "expect_map" not in lower(PARTS + ROLES, 1, x, out=Y).compiled.ptx


def test_a_use_that_may_not_run_is_never_refused(lower):
    source = f"""{PARTS}
    __global__ void f(MAP x, MAP optional, MAP a, MAP b, int mode, float*) {{
      if (mode == 0) load_rows<32>(x);
      if (mode == 1) load_rows<8, 1>(x);
      if (blockIdx.y == 1) load_rows<16>(optional);
      load_rows<24>(threadIdx.x < 64 ? a : b);
    }}"""
    optional, a = mapped((16, 64)), mapped((24, 64))
    for x in mapped((32, 64)), mapped((1, 8, 64)):
        lower(source, x, optional, a, a, 0)
    for place, rows in (0, 32), (1, 16), (3, 24):
        maps = [x, optional, a, a]
        maps[place] = mapped((48, 64))
        doubt = rf"argument {place} .*needs (rank 3|a box of \({rows}, 64\)).* never gets there"
        with pytest.warns(UserWarning, match=doubt):
            lower(source, *maps, 0)


RAW = """
#include "gpumem/tensor_copy.cuh"
__global__ void f(const __grid_constant__ gpumem::TensorMap x, float*) {
  __shared__ alignas(128) char tile[128];
  if (threadIdx.x == 0) gpumem::cp_async_bulk_tensor_global_shared_cta(tile, x, {0, 0});
}"""


def test_an_instruction_shows_the_rank_and_that_it_writes(lower):
    with pytest.raises(
        ValueError, match=r"cp.async.bulk.tensor.2d, which needs rank 2, and it has"
    ):
        lower(RAW, X)
    with pytest.warns(
        UserWarning, match="argument 0 of f is a TensorMap that the kernel stores to"
    ):
        lower(RAW, Y)


def test_a_writable_pointer_to_an_input_needs_an_alias(lower):
    source = "__global__ void f(const float* a, float* b, float* c) { *c = *a + *b; }"
    x = np.ones(1, np.float32)
    with pytest.warns(UserWarning, match=r"argument 1 of f goes to a writable float32\*") as caught:
        lower(source, x, x)
    assert len(caught) == 1
    lower(source, x, x, out=[x, x], aliases={1: 0})


def test_dynamic_shared_memory_needs_a_size(lower):
    source = """
    #include "gpumem/shared_memory.cuh"
    __global__ void ours(float* y) { *y = *gpumem::external_memory<float>(); }
    __global__ void neither(float* y) { *y = 1; }
    __global__ void plain(float* y) { extern __shared__ float tile[]; *y = *tile; }"""
    with pytest.raises(ValueError, match="ours calls external_memory, but shared_bytes is 0"):
        lower(source, name="ours")
    with pytest.warns(UserWarning, match="plain uses an extern __shared__ array, but shared_bytes"):
        lower(source, name="plain")
    lower(source, name="neither")
    assert lower(source, name="ours", shared_bytes="sizeof(float)").shared_bytes == 4
