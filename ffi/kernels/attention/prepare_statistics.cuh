// The first kernel of the backward pass, which makes each query's statistics.
#pragma once

#include "attention/geometry.cuh"
#include "attention/query_statistics.cuh"
#include "attention/scores.cuh"
#include "gpumem/common.cuh"
#include "gpumem/fast_math.cuh"
#include "gpumem/half.cuh"
#include "gpumem/reduce.cuh"

namespace gpumem::kernels::attention {

template <class Config>
class PrepareStatistics {
  using Half = HalfOf<Config>;
  using Piece = Vector<Half, 8>;
  static constexpr u32 kLanesPerQuery = 8;
  static constexpr u32 kQueriesAtOnce = kWarpSize / kLanesPerQuery;

 public:
  // Each warp makes one slice. It also clears the later kernels' counters of tiles.
  template <u32 Counters>
  static GPUMEM_DEVICE void run(const TokenArray& result, const TokenArray& remainder,
                                const TokenArray& cotangent, const float* maxima, const float* sums,
                                const Shape& shape, const Config::Scoring& scoring,
                                const QueryStatistics& out, u32* const (&counters)[Counters]) {
    if (blockIdx.x == 0 && threadIdx.x == 0) {
#pragma unroll
      for (u32 i = 0; i < Counters; ++i) *counters[i] = 0;
    }
    const u32 number = blockIdx.x * (blockDim.x / kWarpSize) + warp_index();
    const u32 head = number % shape.heads;
    const u32 first = number / shape.heads % out.slices * QuerySlice::kSize;
    const u32 batch = number / shape.heads / out.slices;
    if (batch >= shape.batch) return;
    const u32 live = live_queries(shape, scoring, batch);
    const u64 index = out.index_of(shape, batch, head, first);
    QuerySlice& slice = out.data[index];

    const u32 lane = lane_index();
    const bool is_live = lane < QuerySlice::kSize && first + lane < live;
    const u64 own = u64{batch * shape.heads + head} * shape.queries + first + lane;
    const float maximum = is_live ? maxima[own] : 0;
    const float sum = is_live ? sums[own] : 1;

    float dots[QuerySlice::kSize / kQueriesAtOnce];
#pragma unroll
    for (u32 i = 0; i < QuerySlice::kSize / kQueriesAtOnce; ++i) {
      const u32 query = first + i * kQueriesAtOnce + lane / kLanesPerQuery;
      dots[i] = own_dot(result.at(batch, query, head), remainder.at(batch, query, head),
                        cotangent.at(batch, query, head), query < live);
    }
#pragma unroll
    for (u32 i = 0; i < QuerySlice::kSize / kQueriesAtOnce; ++i) {
      const float dot = warp_reduce<kLanesPerQuery>(dots[i], Sum{});
      if (lane % kLanesPerQuery == 0) slice.dots[i * kQueriesAtOnce + lane / kLanesPerQuery] = dot;
    }

    const bool ordinary = !is_live || is_ordinary<typename Config::Scoring>(maximum, shape);
    if (lane < QuerySlice::kSize) {
      slice.shifts[lane] = fast_log2(sum) + (ordinary ? maximum * kLog2e : 0);
      slice.offsets[lane] = ordinary ? 0 : maximum;
    }
    const bool all_ordinary = __all_sync(~0U, ordinary) != 0;
    if (lane == 0) out.needs_exact[index] = all_ordinary ? 0 : 1;
  }

 private:
  // This lane's share of one query's dot product. It is subtracted from numbers that it nearly
  // equals, so the result's 16 bits alone would not do: where keys and values have a mean of twice
  // their spread, dQ would be 7% off.
  static GPUMEM_DEVICE float own_dot(const u16* result, const u16* remainder, const u16* cotangent,
                                     bool exists) {
    const auto read = [&](const u16* row, u32 piece) {
      const bool is_inside = exists && piece < Config::kHeadSize / 8;
      const uint4 bits = is_inside ? __ldg(reinterpret_cast<const uint4*>(row) + piece) : uint4{};
      return to_floats(bit_cast<Piece>(bits));
    };
    float dot = 0;
#pragma unroll
    for (u32 first = 0; first < Config::kHeadSize / 8; first += kLanesPerQuery) {
      const u32 piece = first + lane_index() % kLanesPerQuery;
      const auto x = read(result, piece);
      const auto rest = read(remainder, piece);
      const auto y = read(cotangent, piece);
#pragma unroll
      for (u32 i = 0; i < 8; ++i) dot = fmaf(x[i] + rest[i], y[i], dot);
    }
    return dot;
  }
};

}  // namespace gpumem::kernels::attention
