// Attention's gradients. One launch makes those of the queries, and another those of the keys and
// the values, so that every sum stays in one CTA's registers and is added in a fixed order.
// Large heads leave no registers for dK and dV together, and take a launch for each.
#pragma once

#include "attention/backward_loop.cuh"
#include "attention/geometry.cuh"
#include "attention/query_statistics.cuh"
#include "attention/result_dots.cuh"
#include "attention/schedule.cuh"
#include "attention/stages.cuh"
#include "gpumem/bulk_copy.cuh"
#include "gpumem/common.cuh"
#include "gpumem/shared_memory.cuh"

namespace gpumem::kernels::attention {

struct NoMaps {};

// Maps have the coordinates (feature, head, token, batch).
template <class Config>
struct BackwardInputs {
  const TensorMap& rows;
  const TensorMap& other_rows;
  const TensorMap& first;
  const TensorMap& second;
  Shape shape;
  Config::Scoring scoring;
  QueryStatistics statistics;
  detail::If<Config::kReadsResult, ResultMaps, NoMaps> saved;
};

template <class Config>
class Backward {
  using Inputs = BackwardInputs<Config>;
  using Shared = BackwardShared<Config>;
  static constexpr bool kKeysAreRows = Config::kKeysAreRows;
  static_assert(Config::kSharedBytes >= sizeof(Shared), "the host gives too little shared memory");

 public:
  static GPUMEM_DEVICE void run(const Inputs& in, const BackwardOutputs& out,
                                const TileOrder<Config>& order, u32* counter) {
    Shared& shared = *external_memory<Shared>();
    if (threadIdx.x == 0) {
      prefetch_tensor_map(in.rows);
      prefetch_tensor_map(in.other_rows);
      prefetch_tensor_map(in.first);
      prefetch_tensor_map(in.second);
      shared.stages.init();
    }
    __syncthreads();
    const auto produce = [&] {
      StageWriter<Config, Shared::kArrays> writer(shared.stages);
      for_each_tile(order.count(), counter, [&](u32 number) {
        send(shared, writer, in, order.tile(number, in.shape, in.scoring));
      });
      writer.send_end();
    };
    run_roles<Config>(produce, [&](u32 first_row) {
      BackwardConsumer<Config>(shared, in.shape, in.scoring, in.statistics, out, first_row).run();
    });
  }

 private:
  template <u32 HeadOffset>
  static GPUMEM_DEVICE void load(auto& tokens, const TensorMap& map, Mbarrier& full,
                                 const u32 (&at)[3]) {
    load_panels(tokens, map, full, {HeadOffset + at[0], at[1], at[2]});
  }

  static GPUMEM_DEVICE void send(Shared& shared, auto& writer, const Inputs& in, const Tile& tile) {
    constexpr u32 kTileBytes =
        sizeof(shared.stages.rows[0]) + (kKeysAreRows ? 0 : sizeof(shared.slices[0]));
    constexpr u32 kStepBytes = sizeof(shared.stages.first[0]);
    const u32 key_head = tile.head / Config::kGroup;
    const auto slice_of = [&](const Step& step) {
      const Position at = position_of<Config>(tile, step, 0, 0);
      return in.statistics.index_of(in.shape, at.batch, at.head, at.query);
    };
    const auto load_slices = [&](u32 stage, Mbarrier& full, const Step& step) {
      cp_async_bulk_shared_cluster_global(shared.slices[stage], in.statistics.data + slice_of(step),
                                          sizeof(shared.slices[0]), full);
    };
    const auto is_exact = [&](const Step& step) {
      u32 any = 0;
#pragma unroll
      for (u32 i = 0; i < Shared::kSlices; ++i) {
        any |= __ldg(in.statistics.needs_exact + slice_of(step) + i);
      }
      return any != 0;
    };

    // One run can go ahead of a tile that waits for room. More might fill the rings, and deadlock.
    if constexpr (Config::kReadsResult) {
      ResultDots<Config>::send(shared.stages, writer, in.saved, tile, 0);
    }
    writer.send_tile(tile, kTileBytes, [&](u32 stage, Mbarrier& full) {
      const u32 at[] = {kKeysAreRows ? key_head : tile.head, tile.first, tile.batch};
      load<Config::kHeadOffsets.rows>(shared.stages.rows[stage][0], in.rows, full, at);
      if constexpr (Shared::kArrays > 1)
        load<Config::kHeadOffsets.other_rows>(shared.stages.rows[stage][1], in.other_rows, full,
                                              at);
      if constexpr (!kKeysAreRows) load_slices(stage, full, {});
    });
    if constexpr (Config::kReadsResult) {
#pragma unroll 1
      for (u32 run = 1; run < ResultDots<Config>::kRuns; ++run) {
        ResultDots<Config>::send(shared.stages, writer, in.saved, tile, run);
      }
    }
    for_each_step<Config>(in.shape, in.scoring, tile, is_exact, [&](const Step& step) {
      const u32 at[] = {kKeysAreRows ? step.head : key_head, step.first(), tile.batch};
      constexpr u32 kFirstBytes = kStepBytes + (kKeysAreRows ? sizeof(shared.slices[0]) : 0);
      writer.send_first(in.scoring, tile, step, kFirstBytes, [&](u32 stage, Mbarrier& full) {
        load<Config::kHeadOffsets.first>(shared.stages.first[stage], in.first, full, at);
        if constexpr (kKeysAreRows) load_slices(stage, full, step);
      });
      writer.send_second(kStepBytes, [&](u32 stage, Mbarrier& full) {
        load<Config::kHeadOffsets.second>(shared.stages.second[stage], in.second, full, at);
      });
    });
  }
};

}  // namespace gpumem::kernels::attention
