// Turns a stage's packed weights into the tensor cores' A, in registers, 32 of K at a time.
#pragma once

#include "gemm/scalar_math.cuh"
#include "gpumem/common.cuh"
#include "gpumem/wgmma.cuh"
#include "quantized/code_reader.cuh"
#include "quantized/dequantizer.cuh"
#include "quantized/formats.cuh"
#include "quantized/quantized_operands.cuh"

namespace gpumem::kernels {

template <class Config>
class Unpacker {
 public:
  static constexpr u32 kSlabs = Config::kTileM / (Config::kConsumers * kWgmmaM);
  static constexpr u32 kStepK = 16;
  static constexpr u32 kSteps = kBatchK / kStepK;

 private:
  using Operands = QuantizedOperands<Config>;
  using Reader = CodeReader<typename Operands::Values, bits_in(Config::kValues), kSlabs>;
  using Half = detail::If<Config::kOperandType == Dtype::BF16, scalar::BF16, scalar::F16>;
  using Column =
      Dequantizer<Half, Config::kValues, Config::kScales, Config::kZeros, Config::kHasOneScale>;

 public:
  using Stage = Operands::Stage;
  using Batch = RegisterOperand<Config::kOperandType, kSteps>[kSlabs];
  using Sums = WgmmaAccumulator<Config::kTileN>[kSlabs];

  // Call it for each batch of a stage, in order.
  GPUMEM_DEVICE void unpack(Batch& batch, const Stage& stage, u32 first_k) {
    typename Reader::Codes codes;
    Reader::read(codes, stage.values, first_k);
#pragma unroll
    for (u32 i = 0; i < kSteps * Reader::kOwnColumns; ++i) {
      const u32 step = i / Reader::kOwnColumns;
      const u32 own = i % Reader::kOwnColumns;
      const u32 k = first_k + step * kStepK;
      Column& column = columns_[own];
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
  }

  // Applies what `unpack` left out of whole columns' scales, which every stage has.
  static GPUMEM_DEVICE void finish(Sums& sums, const Stage& stage) {
    if constexpr (Column::kDefersScale) {
#pragma unroll
      for (u32 own = 0; own < Reader::kOwnColumns; ++own) {
        const float scale = Column::deferred_scale(stage.scales.bits_at(0, Reader::column(own)));
#pragma unroll
        for (u32 i = 0; i < Config::kTileN / 4; ++i) {
          sums[own / 2].values[i / 2 * 4 + own % 2 * 2 + i % 2] *= scale;
        }
      }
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
  Column columns_[Reader::kOwnColumns];
};

}  // namespace gpumem::kernels
