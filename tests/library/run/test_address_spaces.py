"""`load`, `store` and the tile copiers, on each memory that they can name."""

import numpy as np
import pytest

from tests.library.run.launching import expect, random, switch

THREADS = 32
TABLE = random((THREADS, 4), np.uint32, seed=1)
# Each copies the rows of `x`, or of the table in constant memory.
COPIES = {
    "generic": "store<GENERIC>(to, load<from(GENERIC)>(&x[at]))",
    "shared": (
        "store<SHARED>(staged, load<from(GLOBAL)>(&x[at]));"
        " store<GLOBAL>(to, load<from(SHARED)>(&tile.elements[at]))"
    ),
    "constant": "store(to, load<from(CONSTANT)>(&table[at]))",
    "global tile": "copy_tile<GLOBAL>(tile, x, out)",
    "constant tile": "copy_tile<CONSTANT>(tile, table, out)",
}

SOURCE = f"""
#include "gpumem/load.cuh"
#include "gpumem/store.cuh"
#include "gpumem/tile_copier.cuh"
using namespace gpumem;
using enum AddressSpace;

using Row = Vector<u32, 4>;
using Tile = SharedTile<u32, {THREADS}, 4>;
using Threads = RowMajorThreads<{THREADS}, 1>;

__constant__ __align__(16) u32 table[] = {{{", ".join(f"{word}U" for word in TABLE.ravel())}}};

GPUMEM_CONSTEXPR LoadOptions from(AddressSpace space) {{
  return {{.width = 4, .address_space = space}};
}}

template <AddressSpace Source>
GPUMEM_DEVICE void copy_tile(Tile& tile, const u32* x, Row* out) {{
  GenericToSharedTileCopier<Threads, 4, NoSwizzle, {THREADS}, Source>::copy(tile, x, 4);
  __syncwarp();
  using Out = SharedToGenericTileCopier<Threads, 4, NoSwizzle, {THREADS}, GLOBAL>;
  Out::copy(out->elements, 4, tile);
}}

__global__ void copy(u32 variant, const u32* x, Row* out) {{
  __shared__ Tile tile;
  const u32 at = 4 * threadIdx.x;
  Row* to = &out[threadIdx.x];
  Row* staged = reinterpret_cast<Row*>(tile.elements) + threadIdx.x;
  {switch(COPIES.values())}
}}
"""


@pytest.mark.parametrize("name", COPIES)
def test_rows_pass_through(check, name):
    x = random(TABLE.shape, np.uint32)
    out = expect(TABLE if "constant" in name else x)
    check(SOURCE, "copy", list(COPIES).index(name), x, out, block=THREADS, arch="sm_80")
