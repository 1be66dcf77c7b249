"""The tile copiers, each with TMA on the other side, so that their swizzles have to agree."""

import numpy as np
import pytest

import jax_gpumem as gm
from tests.library.run.launching import expect, poison, random, switch
from tests.library.run.tiles import stored

ROWS, ROW_STRIDE = 32, 80
TYPES = {"u16": np.uint16, "u32": np.uint32}
# A type, the tile's columns, TMA's swizzle and the same in elements, the threads, and a width.
CASES = [
    ("u16", 64, 128, "Swizzle<3, 3, 3>", "RowMajorThreads<16, 8>", 8),
    ("u16", 32, 64, "Swizzle<2, 3, 3>", "ColumnMajorThreads<8, 4>", 2),
    ("u32", 32, 128, "Swizzle<3, 2, 3>", "RowMajorThreads<4, 4>", 4),
    ("u32", 8, 32, "Swizzle<1, 2, 3>", "ColumnMajorThreads<32, 4>", 1),
    ("u32", 24, 0, "NoSwizzle", "RowMajorThreads<16, 6>", 2),
    # The first leaves gaps between its rows and its columns, and the second interleaves them.
    ("u16", 64, 128, "Swizzle<3, 3, 3>", "ThreadLayout<4, 8, 32, 2>", 8),
    ("u32", 24, 0, "NoSwizzle", "ThreadLayout<16, 3, 3, 7>", 2),
]


def calls(function):
    return switch(
        f"{function}<{name}, {columns}, {swizzle}, {threads}, {width}>(x, out)"
        for name, columns, _, swizzle, threads, width in CASES
    )


SOURCE = f"""
#include "gpumem/tensor_copy.cuh"
#include "gpumem/tile_copier.cuh"
#include "hopper_harness.cuh"

__shared__ Landing landing;

template <class T, u32 Columns, class Swizzled, class Threads, u32 Width>
GPUMEM_DEVICE void copy_out(const TensorMap& x, void* out) {{
  auto& tile = reinterpret_cast<SharedTile<T, {ROWS}, Columns, Swizzled>&>(landing.tile);
  landing.expect(sizeof(tile.elements));
  if (threadIdx.x == 0) {{
    cp_async_bulk_tensor_shared_cluster_global(&tile, x, landing.barrier, {{0, 0}});
  }}
  using Copier = SharedToGenericTileCopier<Threads, Width, Swizzled, 128>;
  if (completes(landing.barrier)) Copier::copy(static_cast<T*>(out), {ROW_STRIDE}, tile);
}}

template <class T, u32 Columns, class Swizzled, class Threads, u32 Width>
GPUMEM_DEVICE void copy_in(const void* x, const TensorMap& out) {{
  auto& tile = reinterpret_cast<SharedTile<T, {ROWS}, Columns, Swizzled>&>(landing.tile);
  landing.tile.poison();
  __syncthreads();
  using Copier = GenericToSharedTileCopier<Threads, Width, Swizzled, 128>;
  Copier::copy(tile, static_cast<const T*>(x), {ROW_STRIDE});
  fence_async_view_proxy();
  __syncthreads();
  if (threadIdx.x != 0) return;
  cp_async_bulk_tensor_global_shared_cta(&tile, out, {{0, 0}});
  cp_async_bulk_commit_group();
  cp_async_bulk_wait_group<0>();
}}

__global__ void to_generic(u32 variant, const __grid_constant__ TensorMap x, void* out) {{
  {calls("copy_out")}
}}

__global__ void to_shared(u32 variant, const void* x, const __grid_constant__ TensorMap out) {{
  {calls("copy_in")}
}}
"""


def matrices(case):
    """The source, the destination once the tile is in it, and the tensor map's options."""
    name, columns, swizzle, *_ = case
    x = random((ROWS + 2, ROW_STRIDE), TYPES[name])
    copied = stored(poison(x.shape, x.dtype), (0, 0), x[:ROWS, :columns])
    return x, copied, {"box": (ROWS, columns), "swizzle": swizzle}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_shared_to_generic_undoes_the_swizzle_of_a_tma_load(check, case):
    x, copied, options = matrices(case)
    check(SOURCE, "to_generic", CASES.index(case), gm.TensorMap(x, **options), expect(copied))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_generic_to_shared_makes_the_swizzle_of_a_tma_store(check, case):
    x, copied, options = matrices(case)
    check(SOURCE, "to_shared", CASES.index(case), x, expect(copied, tensor_map=options))
