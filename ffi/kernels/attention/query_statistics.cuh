// What the gradients' kernels need to know of each query, and how they read it.
#pragma once

#include "attention/geometry.cuh"
#include "gpumem/common.cuh"
#include "gpumem/register_tile.cuh"

namespace gpumem::kernels::attention {

// For 16 queries, so that one bulk copy brings all that a tile or a step needs.
struct alignas(16) QueryGroup {
  static constexpr u32 kSize = Step::kAlignment;

  // A probability is 2^((score - offset) * log2(e) - shift). An ordinary query has no offset.
  float shifts[kSize];
  float offsets[kSize];
  float dots[kSize];  // Of the result with its cotangent.
};

// Both arrays are [batch, heads, groups], with spare groups for a tile that overhangs.
struct QueryStatistics {
  GPUMEM_DEVICE u64 index_of(const Shape& shape, u32 batch, u32 head, u32 query) const {
    return u64{batch * shape.heads + head} * groups + query / QueryGroup::kSize;
  }

  QueryGroup* data;
  u8* needs_exact;
  u32 groups;
};

// The statistics of the queries that are a tile's rows, in registers.
struct RowStatistics {
  GPUMEM_DEVICE void read(const QueryGroup* groups, u32 first_row) {
    RowValues::for_each([&](TilePlace at) {
      const QueryGroup& group = groups[(first_row + at.row()) / QueryGroup::kSize];
      const u32 i = at.row() % QueryGroup::kSize;
      shifts[at] = group.shifts[i];
      offsets[at] = group.offsets[i];
      dots[at] = group.dots[i];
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
  GPUMEM_DEVICE float shift(TilePlace at) const { return pick(group(at).shifts, at); }
  GPUMEM_DEVICE float offset(TilePlace at) const { return pick(group(at).offsets, at); }
  GPUMEM_DEVICE float dot(TilePlace at) const { return pick(group(at).dots, at); }

  GPUMEM_DEVICE const QueryGroup& group(TilePlace at) const { return groups[at.index / 8]; }
  // A thread's columns come in pairs, which one load fetches.
  static GPUMEM_DEVICE float pick(const float* values, TilePlace at) {
    const float2 pair =
        reinterpret_cast<const float2*>(values)[at.index / 4 % 2 * 4 + lane_index() % 4];
    return at.index % 2 == 0 ? pair.x : pair.y;
  }

  const QueryGroup* groups;
};

}  // namespace gpumem::kernels::attention
