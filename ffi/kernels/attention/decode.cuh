// Attention for few queries over a long cache, where there are too few tiles to fill the card.
//
// The CTAs of a cluster take one tile's steps in turn, whatever the length in use, and then merge
// their results through each other's shared memory.
#pragma once

#include "attention/forward_loop.cuh"
#include "attention/geometry.cuh"
#include "attention/schedule.cuh"
#include "attention/stages.cuh"
#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/distributed_shared.cuh"
#include "gpumem/half.cuh"
#include "gpumem/shared_memory.cuh"

namespace gpumem::kernels::attention {

template <class Config>
class Decode {
  using Inputs = ForwardInputs<Config>;
  using Scoring = Config::Scoring;
  using Result = ForwardConsumer<Config>::Result;
  static constexpr u32 kParts = Config::kParts;
  static constexpr u32 kRows = kTileRows<Config>;
  static constexpr u32 kQuadsPerRow = Config::kHeadSize / 4;
  static constexpr u32 kThreads = kWarpgroupSize + kWarpSize;

  struct alignas(8) Summary {
    float maximum;
    float sum;
  };

  struct Shared {
    Stages<Config, 1> stages;
    // This CTA's part of the result, which its peers read.
    Vector<float, 4> results[kRows][kQuadsPerRow];
    Summary summaries[kRows];
    float shares[kRows][kParts];  // What each part is multiplied by.
  };
  static_assert(Config::kConsumers == 1 && kRows <= kWgmmaM, "one warpgroup takes all the rows");
  static_assert(Config::kSharedBytes >= sizeof(Shared), "the host gives too little shared memory");

 public:
  static GPUMEM_DEVICE void run(const Inputs& in, const ForwardOutputs& out,
                                const TileOrder<Config>& order) {
    Shared& shared = *external_memory<Shared>();
    if (threadIdx.x == 0) {
      prefetch_tensor_map(in.queries);
      prefetch_tensor_map(in.keys);
      prefetch_tensor_map(in.values);
      shared.stages.init();
    }
    const Tile tile = order.tile(blockIdx.x / kParts, in.shape, in.scoring);
    const u32 part = blockIdx.x % kParts;
    __syncthreads();

    ForwardProducer<Config> producer(shared.stages, in);
    ForwardConsumer<Config> consumer(shared.stages, in, 0);
    const auto keep = [&](const Tile&, const Result& result, const RowSummary& rows) {
      keep_part(shared, result, rows);
    };
#pragma unroll 1
    for (bool is_exact = false;; is_exact = true) {
      run_roles<Config>(
          [&] {
            producer.send(tile, is_exact, part, kParts);
            producer.send_end();
          },
          [&](u32) { consumer.run(is_exact, part == 0, keep); });
      sync_parts();
      // Every CTA reads the same summaries, and so decides alike.
      const bool ordinary = threadIdx.x >= kRows || weigh_parts(shared, in.shape, out, tile, part);
      if (__syncthreads_and(ordinary ? 1 : 0) != 0 || is_exact) break;
      sync_parts();
    }
    merge_parts(shared, in.shape, out, tile, part);
    __syncwarp();
    if constexpr (kParts > 1) cluster_sync_relaxed();  // No CTA leaves while a peer reads it.
  }

 private:
  static GPUMEM_DEVICE void sync_parts() {
    __syncwarp();
    if constexpr (kParts > 1) {
      cluster_sync_shared();
    } else {
      __syncthreads();
    }
  }

  template <class T>
  static GPUMEM_DEVICE T of_part(const T& own, u32 part) {
    if constexpr (kParts > 1) return load_from_cta(&own, part);
    return own;
  }

  static GPUMEM_DEVICE void keep_part(Shared& shared, const Result& result,
                                      const RowSummary& rows) {
    result.for_each([&](TilePlace at) {
      if (at.row() < kRows) shared.results[at.row()][at.column() / 4][at.column() % 4] = result[at];
    });
    RowValues::for_each([&](TilePlace at) {
      if (at.row() >= kRows || lane_index() % 4 != 0) return;
      shared.summaries[at.row()] = {rows.maxima[at], rows.sums[at]};
    });
  }

  // Each thread merges the summaries of one row. False if that needs the exact way.
  static GPUMEM_DEVICE bool weigh_parts(Shared& shared, const Shape& shape,
                                        const ForwardOutputs& out, const Tile& tile, u32 own_part) {
    const u32 row = threadIdx.x;
    Summary parts[kParts];
    Summary whole{-kInfinity, 0};
#pragma unroll
    for (u32 part = 0; part < kParts; ++part) {
      parts[part] = of_part(shared.summaries[row], part);
      whole.maximum = fmaxf(whole.maximum, parts[part].maximum);
    }
    const auto weight = [&](u32 part) {
      return fast_exp2((parts[part].maximum - whole.maximum) * kLog2e);
    };
#pragma unroll
    for (u32 part = 0; part < kParts; ++part) whole.sum += parts[part].sum * weight(part);
#pragma unroll
    for (u32 part = 0; part < kParts; ++part) {
      shared.shares[row][part] = weight(part) * fast_reciprocal(whole.sum);
    }

    const Position at = position_of<Config>(tile, {}, row, 0);
    const bool is_live = at.query < tile.live_queries;
    if (own_part == 0 && at.query < shape.queries) {
      out.write_summary(shape, at, is_live, whole.maximum, whole.sum);
    }
    return !is_live || is_ordinary<Scoring>(whole.maximum, shape);
  }

  // Each CTA adds up a share of the result, in the order of the parts.
  static GPUMEM_DEVICE void merge_parts(const Shared& shared, const Shape& shape,
                                        const ForwardOutputs& out, const Tile& tile, u32 own_part) {
    using Half = HalfOf<Config>;
#pragma unroll 1
    for (u32 i = threadIdx.x * kParts + own_part; i < kRows * kQuadsPerRow;
         i += kThreads * kParts) {
      const u32 row = i / kQuadsPerRow;
      const u32 quad = i % kQuadsPerRow;
      const Position at = position_of<Config>(tile, {}, row, 0);
      if (at.query >= shape.queries) break;
      Vector<float, 4> sum{};
#pragma unroll
      for (u32 part = 0; part < kParts; ++part) {
        const Vector<float, 4> term = of_part(shared.results[row][quad], part);
#pragma unroll
        for (u32 j = 0; j < 4; ++j) sum[j] = fmaf(term[j], shared.shares[row][part], sum[j]);
      }
      if (at.query >= tile.live_queries) sum = {};
      const auto write = [&](const TokenArray& array) {
        const Vector<Half, 4> rounded = from_floats<Half>(sum);
        reinterpret_cast<Vector<Half, 4>*>(array.at(at.batch, at.query, at.head))[quad] = rounded;
        return to_floats(rounded);
      };
      const Vector<float, 4> written = write(out.result);
      if constexpr (Config::kWithRemainder) {
#pragma unroll
        for (u32 j = 0; j < 4; ++j) sum[j] -= written[j];
        write(out.remainder);
      }
    }
  }
};

}  // namespace gpumem::kernels::attention
