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

// With `CanReadGroupSums`, the main loop is ready to call `add_group` as each group ends.
template <class Config, bool CanReadGroupSums = false>
class Unpacker {
 public:
  static constexpr u32 kSlabs = Config::kTileM / (Config::kConsumers * kWgmmaM);
  static constexpr u32 kStepK = 16;
  static constexpr u32 kSteps = kBatchK / kStepK;

 private:
  using Operands = QuantizedOperands<Config>;
  using Reader = CodeReader<typename Operands::Values, bits_in(Config::kValues), kSlabs>;
  using Half = detail::If<Config::kOperandType == Dtype::BF16, scalar::BF16, scalar::F16>;
  static constexpr ScalesGo kWhere =
      where_scales_go<Half, Config::kValues, Config::kScales, Config::kZeros>(Config::kHasOneScale,
                                                                              CanReadGroupSums);
  using Column = Dequantizer<Half, Config::kValues, Config::kScales, Config::kZeros, kWhere>;

 public:
  static constexpr bool kScalesGroupSums = kWhere == ScalesGo::ON_GROUP_SUMS;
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

  // Scales the sums of the group that holds `k`, moves them to `sums`, and leaves zeros.
  static GPUMEM_DEVICE void add_group(Sums& sums, Sums& group, const Stage& stage, u32 k) {
    for_each_sum(stage, k, [&](u32 slab, u32 i, u32 scale_bits) {
      float& sum = sums[slab].values[i];
      sum = fmaf(group[slab].values[i], to_float<Config::kScales>(scale_bits), sum);
      group[slab].values[i] = 0;
    });
  }

  // Applies what the sums still lack. Any stage will do, since each has a column's only scale.
  static GPUMEM_DEVICE void finish(Sums& sums, const Stage& stage) {
    if constexpr (Column::kScalesTotal) {
      for_each_sum(stage, 0, [&](u32 slab, u32 i, u32 scale_bits) {
        sums[slab].values[i] *= Column::total_scale(scale_bits);
      });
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
  // Calls `visit(slab, index, scale_bits)` for each of a thread's sums, with its column's scale at
  // `k`.
  static GPUMEM_DEVICE void for_each_sum(const Stage& stage, u32 k, auto visit) {
#pragma unroll
    for (u32 own = 0; own < Reader::kOwnColumns; ++own) {
      const u32 scale_bits = stage.scales.bits_at(k, Reader::column(own));
#pragma unroll
      for (u32 i = 0; i < Config::kTileN / 4; ++i) {
        visit(own / 2, i / 2 * 4 + own % 2 * 2 + i % 2, scale_bits);
      }
    }
  }

  Column columns_[Reader::kOwnColumns];
};

}  // namespace gpumem::kernels
