// The first kernel of the backward pass, which makes each query's statistics. The kernel for dQ
// then fills in their dots.
#pragma once

#include "attention/geometry.cuh"
#include "attention/query_statistics.cuh"
#include "attention/scores.cuh"
#include "gpumem/common.cuh"
#include "gpumem/fast_math.cuh"

namespace gpumem::kernels::attention {

template <class Config>
class PrepareStatistics {
  static constexpr u32 kSize = QuerySlice::kSize;

 public:
  // Each thread has one query. It also clears the later kernels' counters of tiles.
  template <u32 Counters>
  static GPUMEM_DEVICE void run(const float* maxima, const float* sums, const Shape& shape,
                                const Config::Scoring& scoring, const QueryStatistics& out,
                                u32* const (&counters)[Counters]) {
    if (blockIdx.x == 0 && threadIdx.x == 0) {
#pragma unroll
      for (u32 i = 0; i < Counters; ++i) *counters[i] = 0;
    }
    const u32 index = blockIdx.x * (blockDim.x / kSize) + threadIdx.x / kSize;
    const u32 line = index / out.slices;
    const u32 batch = line / shape.heads;
    const u32 place = threadIdx.x % kSize;
    const u32 query = index % out.slices * kSize + place;
    const bool is_live =
        query < live_queries(shape, scoring, min(batch, shape.batch - 1)) && batch < shape.batch;
    const u64 own = u64{line} * shape.queries + query;
    const float maximum = is_live ? maxima[own] : 0;
    const float sum = is_live ? sums[own] : 1;

    const bool ordinary = !is_live || is_ordinary<typename Config::Scoring>(maximum, shape);
    const u32 others = __ballot_sync(~0U, !ordinary) >> lane_index() & ((1U << kSize) - 1);
    if (batch >= shape.batch) return;
    QuerySlice& slice = out.data[index];
    slice.shifts[place] = fast_log2(sum) + (ordinary ? maximum * kLog2e : 0);
    slice.offsets[place] = ordinary ? 0 : maximum;
    slice.dots[place] = 0;
    if (place == 0) out.needs_exact[index] = others == 0 ? 0 : 1;
  }
};

}  // namespace gpumem::kernels::attention
