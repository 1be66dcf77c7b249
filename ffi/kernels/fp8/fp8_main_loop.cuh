// The main loop of an fp8 product on Hopper.
//
// The tensor cores keep only about 14 bits of an fp8 sum. So each block of K starts a sum of its
// own, which the threads then scale and add in float32, while the other warpgroup multiplies.
#pragma once

#include "fp8/block_scales.cuh"
#include "gpumem/common.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/vector.cuh"
#include "gpumem/warp.cuh"
#include "gpumem/wgmma.cuh"

namespace gpumem::kernels {

// The scales that one thread needs of one stage.
template <class Scales, u32 Slabs>
class StageScales {
  using OfColumns = typename Scales::B;

 public:
  // Scales per column would take too many registers, so they are read from the stage when used.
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
  template <u32 N, u32 Width>
  GPUMEM_DEVICE void add(WgmmaAccumulator<N>& total, const WgmmaAccumulator<Width>& part, u32 slab,
                         u32 first_column) const {
#pragma unroll
    for (u32 column = 0; column < Width; column += 8) {
      const Vector<float, 2> pair = of_own_columns(first_column + column);
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        float& sum = total.values[(first_column + column) / 2 + i];
        sum = fmaf(of_rows_[slab][i / 2] * pair[i % 2], part.values[column / 2 + i], sum);
      }
    }
  }

 private:
  // The scales of this thread's two columns, among the eight from `first` on.
  GPUMEM_DEVICE Vector<float, 2> of_own_columns(u32 first) const {
    if constexpr (kStaysInStage) {
      const float* own = &in_stage_->values[first + lane_index() % 4 * 2];
      return *reinterpret_cast<const Vector<float, 2>*>(own);
    } else {
      return {of_columns_.of_row(first), of_columns_.of_row(first)};
    }
  }

  float of_rows_[Slabs][2];
  detail::If<kStaysInStage, u8, OfColumns> of_columns_{};
  const OfColumns* in_stage_;
};

template <class Config>
struct Fp8MainLoop {
  using Sources = ScaleSources;
  using Buffers = BlockScales<Config>;
  static constexpr u32 kCopyingThreads =
      Config::kScaleStepA + Config::kScaleStepB > 0 ? kWarpSize : 0;
  static_assert(!Config::kPingPong && Config::kHeldChunks == 0,
                "this loop has neither registers nor time to spare, and never calls `overlap`");

  template <class Consumer, class Stage, u32 Stages, u32 N, u32 Slabs>
  static GPUMEM_DEVICE void run(Consumer& consumer, const Stage (&buffers)[Stages],
                                const Buffers& scales, u32 first_row, u32 k_blocks,
                                WgmmaAccumulator<N> (&totals)[Slabs], auto /*overlap*/) {
    using A = typename Stage::A;
    using B = typename Stage::B;
    using Factors = StageScales<Buffers, Slabs>;
    // A part is as wide as the registers allow, since each part reads A again.
    constexpr u32 kWidth = N > 192 ? N / 2 : N;
    constexpr u32 kParts = Slabs * N / kWidth;
    static_assert(Consumer::kStages >= 2, "the main loop holds two stages at a time");
    const auto release = [&] {
      __syncwarp();
      consumer.release();
    };

    u32 stage = consumer.acquire();
    Factors next(scales, stage, first_row);
    for (auto& total : totals) total = {};
    WgmmaAccumulator<kWidth> part;
#pragma unroll 1
    for (u32 blocks_left = k_blocks; blocks_left > 0; --blocks_left) {
      const Factors factors = next;
      const u32 a = shared_address(&buffers[stage].a);
      const u32 b = shared_address(&buffers[stage].b);
#pragma unroll
      for (u32 i = 0; i < kParts; ++i) {
        const u32 slab = i % Slabs;
        const u32 column = i / Slabs * kWidth;
        wgmma_fence();
#pragma unroll
        for (u32 step = 0; step < A::kSteps; ++step) {
          wgmma<A::kType, A::kOrder, B::kOrder, B::kType>(
              part, A::descriptor(a, first_row + slab * kWgmmaM, step),
              B::descriptor(b, column, step), step > 0);
        }
        wgmma_commit_group();
        // The tensor cores are busy now, so getting ready for the next stage costs no time.
        if (i + 1 == kParts && blocks_left > 1) {
          stage = consumer.acquire();
          next = Factors(scales, stage, first_row);
        }
        wgmma_wait_group<0>();
        part.pin();
        if (i + 1 == kParts && !Factors::kStaysInStage) release();
        factors.add(totals[slab], part, slab, column);
        totals[slab].pin();
      }
      if constexpr (Factors::kStaysInStage) release();
    }
  }
};

}  // namespace gpumem::kernels
