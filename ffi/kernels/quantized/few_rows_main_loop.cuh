// The main loop of a product of a few rows with quantised weights, by mma.sync.
//
// Here unpacking sets the pace, not the tensor cores. With mma.sync no warp waits for its
// warpgroup, and a group's sums can be read at once. Where they are fewer than its weights, its
// scale goes onto them.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/fence.cuh"
#include "gpumem/mma_sync.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/warp.cuh"
#include "quantized/code_reader.cuh"
#include "quantized/quantized_operands.cuh"
#include "quantized/unpacker.cuh"

namespace gpumem::kernels {

template <class Config>
class FewRowsMainLoop {
  using Operands = QuantizedOperands<Config>;
  static constexpr u32 kGroupK = Operands::Scales::kDepth;
  // For each of its columns, a thread has kTileN / 4 sums, and a group's kGroupK / 8 words of A.
  using Weights = Unpacker<Config, (2 * Config::kTileN < kGroupK)>;
  using Stage = Weights::Stage;
  using Sums = Weights::Sums;
  static constexpr u32 kEights = Config::kTileN / 8;

 public:
  struct Sources {};
  struct Buffers {};
  static constexpr u32 kCopyingThreads = 0;

  // Unlike the dense main loops, it takes a `k_blocks` of 0.
  static GPUMEM_DEVICE void run(auto& consumer, const Operands::Buffers& stages,
                                const Buffers& /*own*/, u32 /*first_row*/, u32 k_blocks, Sums& sums,
                                auto /*overlap*/) {
    for (auto& slab : sums) slab = {};
    Weights weights;
#pragma unroll 1
    for (u32 blocks_left = k_blocks; blocks_left > 0; --blocks_left) {
      const Stage& stage = stages[consumer.acquire()];
      add_stage(sums, weights, stage);
      if (blocks_left == 1) Weights::finish(sums, stage);
      // Each lane has read the stage for itself, and no mma has waited for the last scales.
      fence_async_view_proxy();
      __syncwarp();
      consumer.release();
    }
  }

  static GPUMEM_DEVICE void write_sums(const Sums& sums, auto& partial) {
    Weights::write_sums(sums, partial);
  }

 private:
  static GPUMEM_DEVICE void add_stage(Sums& sums, Weights& weights, const Stage& stage) {
    Sums group = {};
#pragma unroll
    for (u32 first_k = 0; first_k < kQuantizedBlockK; first_k += kBatchK) {
      typename Weights::Batch batch;
      weights.unpack(batch, stage, first_k);
      u32 x[kEights][4];
      read_rows(x, stage.x, first_k);
#pragma unroll
      for (u32 step = 0; step < Weights::kSteps; ++step) {
        add_step(Weights::kScalesGroupSums ? group : sums, batch, x, step);
        if constexpr (Weights::kScalesGroupSums) {
          const u32 k = first_k + step * Weights::kStepK;
          if ((k + Weights::kStepK) % kGroupK == 0) Weights::add_group(sums, group, stage, k);
        }
      }
    }
  }

  // For each eight rows of `x`, a batch of K as the B of two steps.
  static GPUMEM_DEVICE void read_rows(u32 (&x)[kEights][4], const Operands::Rows& tile,
                                      u32 first_k) {
    using Rows = Operands::Rows;
    const u32 offset = Rows::offset_of(lane_index() % 8, 2 * first_k + lane_index() / 8 * 16);
#pragma unroll
    for (u32 i = 0; i < kEights; ++i) {
      load_matrix_x4(x[i], shared_address(&tile) + offset + i * 8 * Rows::kSwizzleBytes);
    }
  }

  static GPUMEM_DEVICE void add_step(Sums& sums, const Weights::Batch& batch,
                                     const u32 (&x)[kEights][4], u32 step) {
#pragma unroll
    for (u32 i = 0; i < Weights::kSlabs * kEights; ++i) {
      const u32 slab = i / kEights;
      const u32 eight = i % kEights;
      const u32 word = 2 * step;
      mma_sync_n8<Config::kOperandType>(&sums[slab].values[eight * 4], batch[slab].words[step],
                                        x[eight][word], x[eight][word + 1]);
    }
  }
};

}  // namespace gpumem::kernels
