// Lists the groups of a ragged product from the largest to the smallest.
#pragma once

#include "gemm/group_cursor.cuh"
#include "gpumem/common.cuh"

namespace gpumem::kernels {

// A thread finds its group's place by counting those that go before it. Sizes are cut as in
// `RaggedGroups`.
template <u32 Threads>
struct SortGroups {
  static constexpr u32 kThreads = Threads;

  struct Shape {
    u64 count;
    u64 rows;
  };

  static GPUMEM_DEVICE void run(const i32* sizes, Group* sorted, const Shape& shape) {
    const u32 own = blockIdx.x * Threads + threadIdx.x;
    const u32 count = shape.count;
    const u32 rows = shape.rows;
    if (own >= count) return;
    const u32 own_size = max(sizes[own], 0);
    u32 begin = 0;
    u32 place = 0;
#pragma unroll 16
    for (u32 other = 0; other < count; ++other) {
      const u32 size = max(sizes[other], 0);
      if (other < own) begin = min(begin + size, rows);
      if (size > own_size || (size == own_size && other < own)) ++place;
    }
    sorted[place] = {.index = own, .begin = begin, .end = min(begin + own_size, rows)};
  }
};

}  // namespace gpumem::kernels
