// Blackwell's matrix multiply, from shared memory into tensor memory (sm_100a).
//
// One thread issues it. With `CtaGroup` 2 that is a thread of a pair's leader: each CTA supplies
// its own 128 rows of A and half of B's columns, at the same shared offsets, and receives its own
// rows.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/detail/ptx_text.cuh"
#include "gpumem/detail/require.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/operand_tile.cuh"
#include "gpumem/tmem.cuh"

namespace gpumem {

// tcgen05 reads wgmma's matrix descriptors, once they are marked as its own.
GPUMEM_CONSTEXPR u64 tcgen05_matrix_descriptor(u64 wgmma_descriptor) {
  return wgmma_descriptor | 1ULL << 46;
}

namespace detail {

// Each kind of MMA numbers its own formats.
GPUMEM_CONSTEXPR u32 tcgen05_format(Dtype type) {
  if (type == Dtype::F32) return 2;
  return type == Dtype::BF16 || type == Dtype::E5M2 ? 1 : 0;
}

}  // namespace detail

// The types, orders and shape of an MMA with a float32 result. M and N are the whole pair's.
template <Dtype Type, Major OrderA, Major OrderB, u32 M, u32 N, Dtype TypeB = Type>
GPUMEM_CONSTEXPR u32 tcgen05_instruction_descriptor() {
  detail::check_operand_types<Type, TypeB>();
  static_assert(M == kTmemLanes || M == 2 * kTmemLanes, "M is 128 for each CTA");
  static_assert(N % 16 == 0 && N >= 16 && N <= 256, "N is a multiple of 16, up to 256");
  static_assert(size_of(Type) == 2 || (OrderA == Major::K && OrderB == Major::K),
                "MN-major F32 operands would need another swizzle, and fp8 ones other panels");
  constexpr u32 kFloat32Result = 1;
  return kFloat32Result << 4 | detail::tcgen05_format(Type) << 7 |
         detail::tcgen05_format(TypeB) << 10 | u32{OrderA == Major::MN} << 15 |
         u32{OrderB == Major::MN} << 16 | (N >> 3) << 17 | (M >> 4) << 24;
}

// Starts d = a * b, plus d if `accumulate`, over 32 bytes of K. One thread's MMAs into one
// accumulator run in order.
template <Dtype Type, Major OrderA, Major OrderB, u32 N, u32 CtaGroup = 1, Dtype TypeB = Type>
GPUMEM_DEVICE void tcgen05_mma(TmemAddress d, u64 a, u64 b, bool accumulate) {
  detail::require_tcgen05<detail::TargetOf<N>>();
  constexpr u32 kInstruction =
      tcgen05_instruction_descriptor<Type, OrderA, OrderB, CtaGroup * kTmemLanes, N, TypeB>();
  asm volatile(
      "{\n"
      ".reg .pred accumulate;\n"
      "setp.ne.u32 accumulate, %6, 0;\n"
      "tcgen05.mma.cta_group::%0.kind::%1 [%2], %3, %4, %5, accumulate;\n"
      "}"
      :
      : "n"(CtaGroup), GPUMEM_TEXT(detail::name_of(size_of(Type) / 2, "f8f6f4", "f16", "tf32")),
        "r"(d.addr), "l"(a), "l"(b), "r"(kInstruction), "r"(u32{accumulate})
      : "memory");
}

// Has the tensor cores arrive on `barrier` once this thread's MMAs so far have finished. It implies
// tcgen05_fence_before_thread_sync.
template <u32 CtaGroup = 1>
GPUMEM_DEVICE void tcgen05_commit(Mbarrier& barrier) {
  detail::require_tcgen05<detail::TargetOf<CtaGroup>>();
  asm volatile("tcgen05.commit.cta_group::%0.mbarrier::arrive::one.shared::cluster.b64 [%1];"
               :
               : "n"(CtaGroup), "r"(barrier.address())
               : "memory");
}

// The same, on that barrier in each CTA whose rank is a set bit of `cta_mask`.
template <u32 CtaGroup = 1>
GPUMEM_DEVICE void tcgen05_commit_multicast(Mbarrier& barrier, u16 cta_mask) {
  detail::require_tcgen05<detail::TargetOf<CtaGroup>>();
  asm volatile(
      "tcgen05.commit.cta_group::%0.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 "
      "[%1], %2;"
      :
      : "n"(CtaGroup), "r"(barrier.address()), "h"(cta_mask)
      : "memory");
}

}  // namespace gpumem
