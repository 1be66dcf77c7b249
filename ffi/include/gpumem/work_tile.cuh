// What a scheduler hands to the loader and the epilogue: the origin of one tile of the result.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/tensor_copy.cuh"

namespace gpumem {

// The axes that a tensor map has left after those of a matrix.
inline constexpr u32 kMaxBatchRank = kMaxTensorRank - 2;

struct WorkTile {
  u32 m;
  u32 n;
  u32 batch[kMaxBatchRank];
};

// TMA coordinates in a stack of matrices that has the batch axes set in `BatchAxes`, and is
// broadcast along the others. Its tensor map lists the matrix axes, then those batch axes.
template <u32 BatchAxes>
struct MatrixCoords {
  static_assert(BatchAxes < 1U << kMaxBatchRank, "there are at most three batch axes");
  static constexpr u32 kRank = 2 + (BatchAxes & 1) + (BatchAxes >> 1 & 1) + (BatchAxes >> 2 & 1);

  GPUMEM_DEVICE MatrixCoords(u32 contiguous, u32 strided, const WorkTile& tile)
      : values{static_cast<i32>(contiguous), static_cast<i32>(strided)} {
    u32 next = 2;
#pragma unroll
    for (u32 axis = 0; axis < kMaxBatchRank; ++axis) {
      if ((BatchAxes >> axis & 1) != 0) values[next++] = static_cast<i32>(tile.batch[axis]);
    }
  }

  i32 values[kRank];
};

}  // namespace gpumem
