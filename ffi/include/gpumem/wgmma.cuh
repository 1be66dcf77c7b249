// Hopper's warpgroup matrix multiply (sm_90a). All 128 threads of a warpgroup call each function.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/detail/ptx_text.cuh"
#include "gpumem/detail/register_lists.cuh"
#include "gpumem/detail/require.cuh"
#include "gpumem/operand_tile.cuh"

namespace gpumem {

inline constexpr u32 kWgmmaM = 64;
inline constexpr u32 kMaxWgmmaN = 256;

// A warpgroup's 64 by N float32 result. Warp w holds rows 16w to 16w + 15. Of each 8 columns, lane
// l holds columns 2(l % 4) and the next: first in the warp's row l / 4, then 8 rows further down.
template <u32 N>
struct WgmmaAccumulator {
  // Stops the compiler from moving accesses to the values across this point. It cannot see that
  // they keep changing between a wgmma and its wait.
  GPUMEM_DEVICE void pin() {
#pragma unroll
    for (float& value : values) asm volatile("" : "+f"(value)::"memory");
  }

  float values[N / 2];
};

// Orders earlier register accesses before the wgmmas that follow.
template <class Target = detail::Target>
GPUMEM_DEVICE void wgmma_fence() {
  detail::require_wgmma<Target>();
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

template <class Target = detail::Target>
GPUMEM_DEVICE void wgmma_commit_group() {
  detail::require_wgmma<Target>();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Blocks until all but the newest `Pending` groups have finished with their operands and results.
template <u32 Pending, class Target = detail::Target>
GPUMEM_DEVICE void wgmma_wait_group() {
  detail::require_wgmma<Target>();
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

namespace detail {

// The end of an instruction's name, from its K on.
GPUMEM_CONSTEXPR PtxText spell_wgmma_types(Dtype a, Dtype b) {
  if (a <= Dtype::F32) {
    return name_of(a, "k16.f32.bf16.bf16", "k16.f32.f16.f16", "k8.f32.tf32.tf32");
  }
  return PtxText("k32.f32") + (a == Dtype::E4M3 ? ".e4m3" : ".e5m2") +
         (b == Dtype::E4M3 ? ".e4m3" : ".e5m2");
}

// An instruction's last operands, which only the 16-bit types have.
GPUMEM_CONSTEXPR PtxText spell_wgmma_orders(Dtype type, Major a, Major b) {
  return only_if(size_of(type) == 2,
                 PtxText(a == Major::MN ? ", 1" : ", 0") + (b == Major::MN ? ", 1" : ", 0"));
}

}  // namespace detail

// Each width `n` has its own list of `count` accumulator registers.
// clang-format off
#define GPUMEM_WGMMA_IF_WIDTH(n, count, descriptors, flag, types, orders)                     \
  if constexpr (Width == (n))                                                                 \
    asm volatile("{\n"                                                                        \
                 ".reg .pred accumulate;\n"                                                   \
                 "setp.ne.u32 accumulate, " flag ", 0;\n"                                     \
                 "wgmma.mma_async.sync.aligned.m64n" #n types " {" GPUMEM_REGISTERS_##count   \
                 "}, " descriptors ", accumulate, 1, 1" orders ";\n"                          \
                 "}"                                                                          \
                 : GPUMEM_BIND_##count("+f", d.values, First / 2)                             \
                 : "l"(a), "l"(b), "r"(u32{accumulate}),                                      \
                   GPUMEM_TEXT(detail::spell_wgmma_types(Type, TypeB)),                       \
                   GPUMEM_TEXT(detail::spell_wgmma_orders(Type, OrderA, OrderB)))
// clang-format on

// Starts d = a * b, plus d if `accumulate`, over 32 bytes of K, in `Width` of d's columns from
// `First` on. `a` and `b` are matrix descriptors. Sums of fp8 keep only about 14 bits.
template <Dtype Type, Major OrderA, Major OrderB, u32 First, u32 Width, Dtype TypeB = Type, u32 N>
GPUMEM_DEVICE void wgmma_columns(WgmmaAccumulator<N>& d, u64 a, u64 b, bool accumulate) {
  detail::check_operand_types<Type, TypeB>();
  static_assert(Width == 8 || Width == 16 || (Width % 32 == 0 && Width > 0 && Width <= kMaxWgmmaN),
                "one wgmma is 8 or 16 columns wide, or a multiple of 32 up to 256");
  static_assert(First % 8 == 0 && First + Width <= N, "the columns must lie in the accumulator");
  static_assert(size_of(Type) == 2 || (OrderA == Major::K && OrderB == Major::K),
                "wgmma reads MN-major operands only in 16-bit types");
  detail::require_wgmma<detail::TargetOf<N>>();
  GPUMEM_WGMMA_IF_WIDTH(8, 4, "%4, %5", "%6", "%7", "%8");
  GPUMEM_WGMMA_IF_WIDTH(16, 8, "%8, %9", "%10", "%11", "%12");
  GPUMEM_WGMMA_IF_WIDTH(32, 16, "%16, %17", "%18", "%19", "%20");
  GPUMEM_WGMMA_IF_WIDTH(64, 32, "%32, %33", "%34", "%35", "%36");
  GPUMEM_WGMMA_IF_WIDTH(96, 48, "%48, %49", "%50", "%51", "%52");
  GPUMEM_WGMMA_IF_WIDTH(128, 64, "%64, %65", "%66", "%67", "%68");
  GPUMEM_WGMMA_IF_WIDTH(160, 80, "%80, %81", "%82", "%83", "%84");
  GPUMEM_WGMMA_IF_WIDTH(192, 96, "%96, %97", "%98", "%99", "%100");
  GPUMEM_WGMMA_IF_WIDTH(224, 112, "%112, %113", "%114", "%115", "%116");
  GPUMEM_WGMMA_IF_WIDTH(256, 128, "%128, %129", "%130", "%131", "%132");
}

// The same, in all of d.
template <Dtype Type, Major OrderA, Major OrderB, Dtype TypeB = Type, u32 N>
GPUMEM_DEVICE void wgmma(WgmmaAccumulator<N>& d, u64 a, u64 b, bool accumulate) {
  wgmma_columns<Type, OrderA, OrderB, 0, N, TypeB>(d, a, b, accumulate);
}

#undef GPUMEM_WGMMA_IF_WIDTH

}  // namespace gpumem
