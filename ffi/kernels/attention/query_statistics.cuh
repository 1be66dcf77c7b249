// What the gradients' kernels need to know of each query, and how they read it.
#pragma once

#include "attention/geometry.cuh"
#include "gpumem/common.cuh"
#include "gpumem/register_tile.cuh"

namespace gpumem::kernels::attention {

// For 16 queries, so that one bulk copy brings all that a tile or a step needs.
struct alignas(16) QuerySlice {
  static constexpr u32 kSize = Step::kAlignment;

  // A probability is 2^((score - offset) * log2(e) - shift). An ordinary query has no offset.
  float shifts[kSize];
  float offsets[kSize];
  float dots[kSize];  // Of the result with its cotangent. The kernel for dQ makes them.
};

// Both arrays are [batch, heads, slices], with spare slices for a tile that overhangs.
struct QueryStatistics {
  GPUMEM_DEVICE u64 index_of(const Shape& shape, u32 batch, u32 head, u32 query) const {
    return u64{batch * shape.heads + head} * slices + query / QuerySlice::kSize;
  }

  QuerySlice* data;
  u8* needs_exact;
  u32 slices;
};

// The statistics of the queries that are a tile's rows, in registers.
struct RowStatistics {
  GPUMEM_DEVICE void read(const QuerySlice* slices, u32 first_row) {
    RowValues::for_each([&](TilePlace at) {
      const QuerySlice& slice = slices[(first_row + at.row()) / QuerySlice::kSize];
      const u32 i = at.row() % QuerySlice::kSize;
      shifts[at] = slice.shifts[i];
      offsets[at] = slice.offsets[i];
    });
  }

  // Hands the dots on to the kernels for dK and dV. Dead queries keep their zeros.
  GPUMEM_DEVICE void write_dots(const QueryStatistics& out, const Shape& shape, const Tile& tile,
                                u32 first_row) const {
    RowValues::for_each([&](TilePlace at) {
      const u32 query = tile.first + first_row + at.row();
      if (lane_index() % 4 != 0 || query >= tile.live_queries) return;
      QuerySlice& slice = out.data[out.index_of(shape, tile.batch, tile.head, query)];
      slice.dots[query % QuerySlice::kSize] = dots[at];
    });
  }

  GPUMEM_DEVICE float shift(TilePlace at) const { return shifts[at]; }
  GPUMEM_DEVICE float offset(TilePlace at) const { return offsets[at]; }
  GPUMEM_DEVICE float dot(TilePlace at) const { return dots[at]; }

  RowValues shifts;
  RowValues offsets;
  RowValues dots;
};

// Those of a step's columns would take too many registers, and are read when they are used.
struct ColumnStatistics {
  GPUMEM_DEVICE float shift(TilePlace at) const { return pick(slice(at).shifts, at); }
  GPUMEM_DEVICE float offset(TilePlace at) const { return pick(slice(at).offsets, at); }
  GPUMEM_DEVICE float dot(TilePlace at) const { return pick(slice(at).dots, at); }

  GPUMEM_DEVICE const QuerySlice& slice(TilePlace at) const { return slices[at.index / 8]; }
  // A thread's columns come in pairs, which one load fetches.
  static GPUMEM_DEVICE float pick(const float* values, TilePlace at) {
    const float2 pair =
        reinterpret_cast<const float2*>(values)[at.index / 4 % 2 * 4 + lane_index() % 4];
    return at.index % 2 == 0 ? pair.x : pair.y;
  }

  const QuerySlice* slices;
};

}  // namespace gpumem::kernels::attention
