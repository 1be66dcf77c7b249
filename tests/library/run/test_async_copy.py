"""`async_copy` and its groups."""

import itertools

import numpy as np
import pytest

from tests.library.run.launching import L2_EVICTIONS, POISON_BYTE, expect, padded, random, switch

THREADS = 128
OPTIONS = [
    "",
    ".bypass_L1_16B = false",
    *(f".l2_prefetch = {size}" for size in (64, 128, 256)),
    *(f".eviction_policy = {name}" for name in L2_EVICTIONS[1:]),
    ".bypass_L1_16B = false, .l2_prefetch = 128, .eviction_policy = EVICT_LAST",
]
# The byte that each of these leaves past `src_size`.
FILLS = {
    ".fill = Fill::NONE": POISON_BYTE,
    ".fill = Fill::NAN": 0xFF,
    ".eviction_policy = EVICT_FIRST, .fill = Fill::NAN": 0xFF,
}
COPIES = list(itertools.product((4, 8, 16), (*OPTIONS, *FILLS)))

SOURCE = f"""
#include "gpumem/async_copy.cuh"
#include "harness.cuh"

template <u32 Bytes, AsyncCopyOptions Options>
GPUMEM_DEVICE void copy_piece(Tile& tile, const u8* x, const u32* sizes) {{
  const u32 at = threadIdx.x * Bytes;
  if (sizes[threadIdx.x] == Bytes) {{
    async_copy<Bytes, Options>(tile.bytes + at, x + at);
  }} else {{
    async_copy<Bytes, Options>(tile.bytes + at, x + at, sizes[threadIdx.x]);
  }}
}}

__global__ void copy(u32 variant, const u8* x, const u32* sizes, u8* out) {{
  __shared__ Tile tile;
  tile.poison();
  __syncthreads();
  {switch(f"copy_piece<{n}, AsyncCopyOptions{{{x}}}>(tile, x, sizes)" for n, x in COPIES)}
  async_copy_wait_all();
  __syncthreads();
  tile.write_to(out);
}}
"""

FILL_SOURCE = """
#include "gpumem/async_copy.cuh"
#include "harness.cuh"

__global__ void copy_or_fill(const T* x, const bool* wanted, T fill, u8* out) {
  __shared__ Tile tile;
  tile.poison();
  __syncthreads();
  const u32 at = threadIdx.x * 16 / sizeof(T);
  async_copy<16>(reinterpret_cast<T*>(tile.bytes) + at, x + at, wanted[threadIdx.x], fill);
  async_copy_wait_all();
  __syncthreads();
  tile.write_to(out);
}
"""

RING_SOURCE = """
#include "gpumem/async_copy.cuh"
#include "harness.cuh"

using Piece = Vector<u32, 4>;

// Reverses each row, with `pending` later rows in flight while it reads one.
__global__ void reverse_rows(u32 pending, const Piece* x, u32 rows, Piece* out) {
  __shared__ Piece ring[4][128];
  with_constant<0U, 3U>(pending, [&]<u32 Pending>() {
    for (u32 next = 0; next < rows + Pending; ++next) {
      if (next < rows) async_copy<16>(&ring[next % 4][threadIdx.x], &x[next * 128 + threadIdx.x]);
      // The last groups are empty, so that the count of later groups stays the same.
      async_copy_commit_group();
      if (next + 1 <= Pending) continue;
      async_copy_wait_group<Pending>();
      __syncthreads();
      const u32 row = next - Pending;
      out[row * 128 + threadIdx.x] = ring[row % 4][127 - threadIdx.x];
      __syncthreads();
    }
  });
}
"""


@pytest.mark.parametrize(("size", "options"), COPIES)
def test_a_copy_takes_src_size_bytes_and_fills_the_rest(check, size, options):
    x = random((THREADS, size), np.uint8)
    # The first warps copy whole pieces, and the others pieces of every length.
    sizes = np.where(np.arange(THREADS) < 64, size, np.arange(THREADS) % (size + 1))
    fill = np.uint8(FILLS.get(options, 0))
    out = expect(padded(np.where(np.arange(size) < sizes[:, None], x, fill)))
    variant = COPIES.index((size, options))
    check(SOURCE, "copy", variant, x, sizes.astype(np.uint32), out, arch="sm_80")


@pytest.mark.parametrize(("dtype", "fill"), [("uint8", 7), ("uint16", 0x7FC0), ("float32", np.nan)])
def test_a_false_predicate_stores_the_fill(check, dtype, fill):
    dtype = np.dtype(dtype)
    x, wanted = random((THREADS, 16 // dtype.itemsize), dtype), np.arange(THREADS) % 3 == 0
    out = expect(padded(np.where(wanted[:, None], x, np.array(fill, dtype))))
    check(FILL_SOURCE, "copy_or_fill", x, wanted, fill, out, constants={"T": dtype}, arch="sm_80")


@pytest.mark.parametrize("pending", range(4))
def test_waiting_for_a_group_makes_it_readable(check, pending):
    x = random((40, THREADS, 4), np.uint32, seed=pending)
    check(RING_SOURCE, "reverse_rows", pending, x, len(x), expect(x[:, ::-1]), arch="sm_80")
