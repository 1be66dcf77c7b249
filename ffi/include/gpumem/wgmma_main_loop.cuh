// The consumer's side of a product on Hopper: multiplying pipeline stages into registers.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/wgmma.cuh"

namespace gpumem {

// One warpgroup multiplies `Slabs` runs of 64 rows of A's tile, from `first_row` on, by the first
// `N` columns of B's. It consumes `k_blocks` blocks of K, at least one, and returns with the sums
// in `accumulators`. A stage holds `KGroupSize` blocks, as in load_AB; a last group is used whole.
//
// `overlap()` is called once per stage while the tensor cores are busy. It must not touch the
// accumulators.
template <u32 KGroupSize = 1, class Consumer, class Stage, u32 Buffers, u32 N, u32 Slabs,
          class Overlap>
GPUMEM_DEVICE void wgmma_main_loop(Consumer& consumer, const Stage (&buffers)[Buffers],
                                   u32 first_row, u32 k_blocks,
                                   WgmmaAccumulator<N> (&accumulators)[Slabs], Overlap overlap,
                                   SourceLocation caller = SourceLocation::here()) {
  using A = typename Stage::A;
  using B = typename Stage::B;
  // A wider accumulator takes two instructions, and the second must start on a panel of B.
  constexpr u32 kLeft = N > kMaxWgmmaN ? 192 : N;
  static_assert(N <= B::kExtent, "the accumulator is wider than B's tile");
  static_assert(Consumer::kStages >= 2, "the main loop holds two stages at a time");
  detail::check_k_groups<Buffers, KGroupSize, Consumer::kStages>();

#pragma unroll 1
  for (u32 k_block = 0; k_block < k_blocks; k_block += KGroupSize) {
    const Stage* group = &buffers[detail::acquire_for(consumer, caller) * KGroupSize];
    wgmma_fence();
#pragma unroll
    for (u32 i = 0; i < KGroupSize * A::kSteps; ++i) {
      const Stage& stage = group[i / A::kSteps];
      const u32 step = i % A::kSteps;
#pragma unroll
      for (u32 slab = 0; slab < Slabs; ++slab) {
        const u64 a = A::descriptor(shared_address(&stage.a), first_row + slab * kWgmmaM, step);
        const u32 b = shared_address(&stage.b);
        const bool accumulate = k_block > 0 || i > 0;
        wgmma_columns<A::kType, A::kOrder, B::kOrder, 0, kLeft, B::kType>(
            accumulators[slab], a, B::descriptor(b, 0, step), accumulate);
        if constexpr (kLeft < N) {
          wgmma_columns<A::kType, A::kOrder, B::kOrder, kLeft, N - kLeft, B::kType>(
              accumulators[slab], a, B::descriptor(b, kLeft, step), accumulate);
        }
      }
    }
    wgmma_commit_group();

    // This stage stays in flight, so that the tensor cores have work while the next is awaited.
    wgmma_wait_group<1>();
    if (k_block > 0) consumer.release();
    overlap();
  }

  wgmma_wait_group<0>();
  consumer.release();
#pragma unroll
  for (auto& accumulator : accumulators) accumulator.pin();
}

}  // namespace gpumem
