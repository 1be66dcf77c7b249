// The main loop of a product with quantised weights on Hopper, by wgmma.
//
// A warpgroup takes 64 or 128 columns of weights, in batches of 32 of K. It unpacks one batch while
// the tensor cores multiply the one before.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/wgmma.cuh"
#include "quantized/code_reader.cuh"
#include "quantized/quantized_operands.cuh"
#include "quantized/unpacker.cuh"

namespace gpumem::kernels {

template <class Config>
class QuantizedMainLoop {
  using Operands = QuantizedOperands<Config>;
  using Weights = Unpacker<Config>;
  using Stage = Weights::Stage;
  using Sums = Weights::Sums;
  // A wait between batches costs up to a tenth, but the widest tile would spill without one.
  static constexpr bool kHoldsOnlyThreeBatches = Weights::kSlabs == 2 && Config::kTileN >= 64;

 public:
  struct Sources {};
  struct Buffers {};
  static constexpr u32 kCopyingThreads = 0;

  // Unlike the dense main loops, it takes a `k_blocks` of 0.
  static GPUMEM_DEVICE void run(auto& consumer, const Operands::Buffers& stages,
                                const Buffers& /*own*/, u32 /*first_row*/, u32 k_blocks, Sums& sums,
                                auto /*overlap*/) {
    for (auto& slab : sums) slab = {};
    for (auto& slab : sums) slab.pin();
    Weights weights;
#pragma unroll 1
    for (u32 blocks_left = k_blocks; blocks_left > 0; --blocks_left) {
      const Stage& stage = stages[consumer.acquire()];
#pragma unroll
      for (u32 k = 0; k < kQuantizedBlockK; k += kBatchK) {
        typename Weights::Batch batch;
        weights.unpack(batch, stage, k);
        for (auto& slab : batch) slab.pin();
        multiply(sums, batch, stage, k);
        if (kHoldsOnlyThreeBatches && k == 2 * kBatchK) wgmma_wait_group<1>();
      }
      // ptxas may serialise every wgmma if one that reads registers is in flight as the loop turns.
      // The SM's other warpgroups fill the gap.
      wgmma_wait_group<0>();
      for (auto& slab : sums) slab.pin();
      if (blocks_left == 1) Weights::finish(sums, stage);
      __syncwarp();  // Each lane has read the stage for itself.
      consumer.release();
    }
  }

  static GPUMEM_DEVICE void write_sums(const Sums& sums, auto& partial) {
    Weights::write_sums(sums, partial);
  }

 private:
  static GPUMEM_DEVICE void multiply(Sums& sums, const Weights::Batch& batch, const Stage& stage,
                                     u32 first_k) {
    wgmma_fence();
#pragma unroll
    for (u32 i = 0; i < Weights::kSteps * Weights::kSlabs; ++i) {
      const u32 step = i / Weights::kSlabs;
      const u32 slab = i % Weights::kSlabs;
      const u64 x =
          Operands::Rows::descriptor(shared_address(&stage.x), 0, first_k / Weights::kStepK + step);
      wgmma<Config::kOperandType, Major::K>(sums[slab], batch[slab].words[step], x, true);
    }
    wgmma_commit_group();
  }
};

}  // namespace gpumem::kernels
