// What a scheduler hands to the loader and the epilogue: the origin of one tile of the result.
// Also, finding that tile's matrices in an array.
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

// A stack of matrices with contiguous rows. Strides are in bytes, and 0 for an axis that it lacks.
struct StridedMatrices {
  // The address of a byte of a row, in the matrix that `tile` belongs to.
  GPUMEM_DEVICE u8* at(const WorkTile& tile, u32 row, u64 byte) const {
    u64 offset = row * row_stride + byte;
#pragma unroll
    for (u32 axis = 0; axis < kMaxBatchRank; ++axis) {
      offset += tile.batch[axis] * batch_strides[axis];
    }
    return static_cast<u8*>(data) + offset;
  }

  void* data;
  u64 row_stride;
  u64 batch_strides[kMaxBatchRank];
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
