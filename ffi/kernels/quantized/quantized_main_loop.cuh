// The main loop of a product with quantised weights on Hopper. It unpacks them in registers.
//
// A warpgroup takes 64 or 128 columns of weights, in batches of 32 of K. It unpacks one batch while
// the tensor cores multiply the one before.
#pragma once

#include "gemm/scalar_math.cuh"
#include "gpumem/common.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/wgmma.cuh"
#include "quantized/code_reader.cuh"
#include "quantized/dequantizer.cuh"
#include "quantized/formats.cuh"
#include "quantized/quantized_operands.cuh"

namespace gpumem::kernels {

template <class Config>
class QuantizedMainLoop {
  static constexpr Dtype kType = Config::kOperandType;
  static constexpr u32 kSlabs = Config::kTileM / (Config::kConsumers * kWgmmaM);
  static constexpr u32 kStepK = 16;
  static constexpr u32 kBatchSteps = kBatchK / kStepK;

  using Operands = QuantizedOperands<Config>;
  using Stage = Operands::Stage;
  using Reader = CodeReader<typename Operands::Values, bits_in(Config::kValues), kSlabs>;
  using Column =
      Dequantizer<detail::If<kType == Dtype::BF16, scalar::BF16, scalar::F16>, Config::kValues,
                  Config::kScales, Config::kZeros, Config::kHasOneScale>;
  using Batch = RegisterOperand<kType, kBatchSteps>[kSlabs];
  using Sums = WgmmaAccumulator<Config::kTileN>[kSlabs];

 public:
  struct Sources {};
  struct Buffers {};
  static constexpr u32 kCopyingThreads = 0;

  // Unlike other main loops, it takes a `k_blocks` of 0.
  static GPUMEM_DEVICE void run(auto& consumer, const Operands::Buffers& stages,
                                const Buffers& /*own*/, u32 /*first_row*/, u32 k_blocks, Sums& sums,
                                auto /*overlap*/) {
    for (auto& slab : sums) slab = {};
    for (auto& slab : sums) slab.pin();
    Column columns[2 * kSlabs];
#pragma unroll 1
    for (u32 blocks_left = k_blocks; blocks_left > 0; --blocks_left) {
      const Stage& stage = stages[consumer.acquire()];
#pragma unroll
      for (u32 k = 0; k < kQuantizedBlockK; k += kBatchK) {
        Batch batch;
        unpack(batch, columns, stage, k);
        multiply(sums, batch, stage, k);
        // The next batch can then have the registers of the one before this.
        if (k > 0 && k + kBatchK < kQuantizedBlockK) wgmma_wait_group<1>();
      }
      // ptxas may serialise every wgmma if one that reads registers is in flight as the loop turns.
      // The SM's other warpgroups fill the gap.
      wgmma_wait_group<0>();
      for (auto& slab : sums) slab.pin();
      if constexpr (Column::kDefersScale) {
        if (blocks_left == 1) apply_scales(sums, stage);
      }
      __syncwarp();  // Each lane has read the stage for itself.
      consumer.release();
    }
  }

  // Writes the sums to a PartialTile, each at the column that its row of A stood for.
  static GPUMEM_DEVICE void write_sums(const Sums& sums, auto& partial) {
#pragma unroll
    for (u32 slab = 0; slab < kSlabs; ++slab) {
      partial.template write<Reader::kQuadStep, Reader::kRowStep>(
          sums[slab].values, Reader::first_column() + slab * Reader::kSlabStep);
    }
  }

 private:
  static GPUMEM_DEVICE void unpack(Batch& batch, Column (&columns)[2 * kSlabs], const Stage& stage,
                                   u32 first_k) {
    typename Reader::Codes codes;
    Reader::read(codes, stage.values, first_k);
#pragma unroll
    for (u32 i = 0; i < kBatchSteps * 2 * kSlabs; ++i) {
      const u32 step = i / (2 * kSlabs);
      const u32 own = i % (2 * kSlabs);
      const u32 k = first_k + step * kStepK;
      Column& column = columns[own];
      if constexpr (Config::kZeros != Format::NONE) {
        if (k % Operands::Zeros::kDepth == 0) {
          column.set_zero_point(stage.zeros.bits_at(k, Reader::column(own)));
        }
      }
      if constexpr (Column::kAppliesScale) {
        if (k % Operands::Scales::kDepth == 0) {
          column.set_scale(stage.scales.bits_at(k, Reader::column(own)));
        }
      }
      u32* words = batch[own / 2].words[step];
      const u32 eight = 2 * step;
      words[own % 2] = column(codes[own][eight]);
      words[own % 2 + 2] = column(codes[own][eight + 1]);
    }
    for (auto& slab : batch) slab.pin();
  }

  static GPUMEM_DEVICE void multiply(Sums& sums, const Batch& batch, const Stage& stage,
                                     u32 first_k) {
    wgmma_fence();
#pragma unroll
    for (u32 i = 0; i < kBatchSteps * kSlabs; ++i) {
      const u32 step = i / kSlabs;
      const u64 x =
          Operands::Rows::descriptor(shared_address(&stage.x), 0, first_k / kStepK + step);
      wgmma<kType, Major::K>(sums[i % kSlabs], batch[i % kSlabs].words[step], x, true);
    }
    wgmma_commit_group();
  }

  // Every stage has brought the columns' only scales.
  static GPUMEM_DEVICE void apply_scales(Sums& sums, const Stage& stage) {
#pragma unroll
    for (u32 own = 0; own < 2 * kSlabs; ++own) {
      const float scale = to_float<Config::kScales>(stage.scales.bits_at(0, Reader::column(own)));
#pragma unroll
      for (u32 i = 0; i < Config::kTileN / 4; ++i) {
        sums[own / 2].values[i / 2 * 4 + own % 2 * 2 + i % 2] *= scale;
      }
    }
  }
};

}  // namespace gpumem::kernels
