// The consumer's side of an fp8 product on Hopper.
//
// The tensor cores keep only about 14 bits of an fp8 sum. So each block of K starts a sum of its
// own, which the threads then scale and add in float32, while the other warpgroup multiplies.
//
// A block's two scales are multiplied first, which could overflow or underflow if they are extreme.
// From the first block with such a scale on, a tile therefore takes a second, slower loop.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/vector.cuh"
#include "gpumem/warp.cuh"
#include "gpumem/wgmma.cuh"

namespace gpumem::kernels {

// Whether the product of two scales that a warpgroup needs of a stage might be neither zero nor a
// normal float. All its warps look at the same scales, so they all take the same loop.
template <u32 Slabs, class Scales>
GPUMEM_DEVICE bool has_extreme_scales(const Scales& scales, u32 stage, u32 first_row) {
  if constexpr (Scales::kOfBothOperands) {
    // This orders floats by magnitude, but puts zero last.
    const auto rank = [](float x) { return __float_as_uint(x) * 2 - 1; };
    float largest = 0;
    u32 lowest_rank = ~0U;
    const auto include = [&](float scale) {
      largest = fmaxf(largest, fabsf(scale));
      lowest_rank = min(lowest_rank, rank(scale));
    };
#pragma unroll
    for (u32 row = 0; row < Slabs * kWgmmaM; row += kWarpSize) {
      include(scales.a[stage].of_row(first_row + row + lane_index()));
    }
#pragma unroll
    for (u32 i = 0; i < Scales::B::kCount; i += kWarpSize) {
      include(scales.b[stage].values[i + lane_index() % Scales::B::kCount]);
    }
    return __ballot_sync(~0U, largest > 0x1p63F || lowest_rank < rank(0x1p-63F)) != 0;
  } else {
    return false;
  }
}

// `sum + a * b * part`, even where `a * b` leaves the range of a float and the whole term does not.
GPUMEM_DEVICE float add_with_any_scales(float sum, float a, float b, float part) {
  const bool is_a_larger = fabsf(a) > fabsf(b);
  const float larger = is_a_larger ? a : b;
  const float smaller = is_a_larger ? b : a;
  const float both = smaller == 0 ? 1 : fabsf(a * b);
  const bool fits = both >= 0x1p-126F && both < 0x1p127F;
  return fmaf(fits ? a * b : smaller, part * (fits ? 1 : larger), sum);
}

// The scales that one thread needs of one stage.
template <class Scales, u32 Slabs>
class StageScales {
  using OfColumns = typename Scales::B;

 public:
  // Those of single columns would take too many registers, and are read as they are used.
  static constexpr bool kStaysInStage = OfColumns::kStep == 1;

  // `first_row` is the warpgroup's.
  GPUMEM_DEVICE StageScales(const Scales& scales, u32 stage, u32 first_row)
      : in_stage_(&scales.b[stage]) {
    const u32 row = first_row + threadIdx.x % kWarpgroupSize / kWarpSize * 16 + lane_index() / 4;
#pragma unroll
    for (u32 i = 0; i < 2 * Slabs; ++i) {
      of_rows_[i / 2][i % 2] = scales.a[stage].of_row(row + i / 2 * kWgmmaM + i % 2 * 8);
    }
    if constexpr (!kStaysInStage) of_columns_ = scales.b[stage];
  }

  // Adds `part`, which has a slab's columns from `first_column` on.
  template <bool AnyScales, u32 N, u32 Width>
  GPUMEM_DEVICE void add(WgmmaAccumulator<N>& total, const WgmmaAccumulator<Width>& part, u32 slab,
                         u32 first_column) const {
#pragma unroll
    for (u32 column = 0; column < Width; column += 8) {
      const Vector<float, 2> pair = of_own_columns(first_column + column);
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        float& sum = total.values[(first_column + column) / 2 + i];
        const float a = of_rows_[slab][i / 2];
        const float b = pair[i % 2];
        const float unscaled = part.values[column / 2 + i];
        sum = AnyScales ? add_with_any_scales(sum, a, b, unscaled) : fmaf(a * b, unscaled, sum);
      }
    }
  }

 private:
  // Among the eight from `first` on.
  GPUMEM_DEVICE Vector<float, 2> of_own_columns(u32 first) const {
    if constexpr (kStaysInStage) {
      const float* own = &in_stage_->values[first + lane_index() % 4 * 2];
      return *reinterpret_cast<const Vector<float, 2>*>(own);
    } else {
      return {of_columns_.of_row(first), of_columns_.of_row(first)};
    }
  }

  float of_rows_[Slabs][2];
  typename detail::Conditional<kStaysInStage, u8, OfColumns>::Type of_columns_{};
  const OfColumns* in_stage_;
};

// Starts the sums of one stage, for 64 rows and `Width` columns.
template <u32 Width, class Stage>
GPUMEM_DEVICE void start_part(WgmmaAccumulator<Width>& part, const Stage& stage, u32 row,
                              u32 column) {
  using A = typename Stage::A;
  using B = typename Stage::B;
  const u32 a = shared_address(&stage.a);
  const u32 b = shared_address(&stage.b);
  wgmma_fence();
#pragma unroll
  for (u32 step = 0; step < A::kSteps; ++step) {
    wgmma<A::kType, A::kOrder, B::kOrder, B::kType>(part, A::descriptor(a, row, step),
                                                    B::descriptor(b, column, step), step > 0);
  }
  wgmma_commit_group();
}

// Adds a stage whose scales may be extreme. Narrow parts leave registers for the longer arithmetic.
template <class Stage, class Scales, u32 N, u32 Slabs>
GPUMEM_DEVICE void add_stage_with_any_scales(WgmmaAccumulator<N> (&totals)[Slabs],
                                             const Stage& operands, const Scales& scales, u32 stage,
                                             u32 first_row) {
  constexpr u32 kWidth = 64;
  WgmmaAccumulator<kWidth> part;
#pragma unroll
  for (u32 i = 0; i < Slabs * N / kWidth; ++i) {
    const u32 slab = i % Slabs;
    const u32 column = i / Slabs * kWidth;
    start_part(part, operands, first_row + slab * kWgmmaM, column);
    wgmma_wait_group<0>();
    part.pin();
    const StageScales<Scales, Slabs> factors(scales, stage, first_row);
    factors.template add</*AnyScales=*/true>(totals[slab], part, slab, column);
    totals[slab].pin();
  }
}

// Like wgmma_main_loop. `scales` is a BlockScales.
template <class Consumer, class Stage, u32 Stages, class Scales, u32 N, u32 Slabs>
GPUMEM_DEVICE void fp8_main_loop(Consumer& consumer, const Stage (&buffers)[Stages],
                                 const Scales& scales, u32 first_row, u32 k_blocks,
                                 WgmmaAccumulator<N> (&totals)[Slabs]) {
  using Factors = StageScales<Scales, Slabs>;
  // As wide as the registers allow, since each part reads A again.
  constexpr u32 kWidth = N > 192 ? N / 2 : N;
  constexpr u32 kParts = Slabs * N / kWidth;
  static_assert(Consumer::kStages >= 2, "the main loop holds two stages at a time");
  const auto release = [&] {
    __syncwarp();
    consumer.release();
  };

  u32 stage = consumer.acquire();
  Factors next(scales, stage, first_row);
  bool has_extremes = has_extreme_scales<Slabs>(scales, stage, first_row);
  for (auto& total : totals) total = {};
  WgmmaAccumulator<kWidth> part;
  u32 blocks_left = k_blocks;
#pragma unroll 1
  for (; blocks_left > 0 && !has_extremes; --blocks_left) {
    const Factors factors = next;
#pragma unroll
    for (u32 i = 0; i < kParts; ++i) {
      const u32 slab = i % Slabs;
      const u32 column = i / Slabs * kWidth;
      start_part(part, buffers[stage], first_row + slab * kWgmmaM, column);
      // Done now, this costs nothing. Between two parts it would leave the tensor cores idle.
      if (i + 1 == kParts && blocks_left > 1) {
        stage = consumer.acquire();
        next = Factors(scales, stage, first_row);
        has_extremes = has_extreme_scales<Slabs>(scales, stage, first_row);
      }
      wgmma_wait_group<0>();
      part.pin();
      if (i + 1 == kParts && !Factors::kStaysInStage) release();
      factors.template add</*AnyScales=*/false>(totals[slab], part, slab, column);
      totals[slab].pin();
    }
    if constexpr (Factors::kStaysInStage) release();
  }

  if constexpr (Scales::kOfBothOperands) {
#pragma unroll 1
    for (; blocks_left > 0; --blocks_left) {
      add_stage_with_any_scales(totals, buffers[stage], scales, stage, first_row);
      release();
      if (blocks_left > 1) stage = consumer.acquire();
    }
  }
}

}  // namespace gpumem::kernels
