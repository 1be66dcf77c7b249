// Hopper's warpgroup matrix multiply (sm_90a). All 128 threads of a warpgroup call each function.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/operand_tile.cuh"

namespace gpumem {

inline constexpr u32 kWgmmaM = 64;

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
GPUMEM_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

GPUMEM_DEVICE void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Blocks until all but the newest `Pending` groups have finished with their operands and results.
template <u32 Pending>
GPUMEM_DEVICE void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// PTX names each accumulator register, so each width needs its own operand list.
// clang-format off
#define GPUMEM_REGISTERS_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define GPUMEM_REGISTERS_128 GPUMEM_REGISTERS_64 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define GPUMEM_REGISTERS_192 GPUMEM_REGISTERS_128 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define GPUMEM_REGISTERS_256 GPUMEM_REGISTERS_192 ", " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, " \
  "%108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, " \
  "%120, %121, %122, %123, %124, %125, %126, %127"

#define GPUMEM_BIND_4(i) "+f"(v[i]), "+f"(v[(i) + 1]), "+f"(v[(i) + 2]), "+f"(v[(i) + 3])
#define GPUMEM_BIND_16(i) \
  GPUMEM_BIND_4(i), GPUMEM_BIND_4((i) + 4), GPUMEM_BIND_4((i) + 8), GPUMEM_BIND_4((i) + 12)
#define GPUMEM_OPERANDS_64 GPUMEM_BIND_16(0), GPUMEM_BIND_16(16)
#define GPUMEM_OPERANDS_128 GPUMEM_OPERANDS_64, GPUMEM_BIND_16(32), GPUMEM_BIND_16(48)
#define GPUMEM_OPERANDS_192 GPUMEM_OPERANDS_128, GPUMEM_BIND_16(64), GPUMEM_BIND_16(80)
#define GPUMEM_OPERANDS_256 GPUMEM_OPERANDS_192, GPUMEM_BIND_16(96), GPUMEM_BIND_16(112)

#define GPUMEM_WGMMA_ASM(n, types, descriptors, flag, transposes)                             \
  asm volatile("{\n"                                                                          \
               ".reg .pred accumulate;\n"                                                     \
               "setp.ne.u32 accumulate, " flag ", 0;\n"                                       \
               "wgmma.mma_async.sync.aligned.m64n" #n types " {" GPUMEM_REGISTERS_##n "}, "   \
               descriptors ", accumulate, 1, 1" transposes ";\n"                              \
               "}"                                                                            \
               : GPUMEM_OPERANDS_##n                                                          \
               : "l"(a), "l"(b), "r"(u32{accumulate}), "n"(int{OrderA == Major::MN}),         \
                 "n"(int{OrderB == Major::MN}))
#define GPUMEM_WGMMA_IF_WIDTH(n, descriptors, flag, transposes)                               \
  if constexpr (N == (n) && Type == Dtype::BF16)                                              \
    GPUMEM_WGMMA_ASM(n, "k16.f32.bf16.bf16", descriptors, flag, ", " transposes);             \
  if constexpr (N == (n) && Type == Dtype::F16)                                               \
    GPUMEM_WGMMA_ASM(n, "k16.f32.f16.f16", descriptors, flag, ", " transposes);               \
  if constexpr (N == (n) && Type == Dtype::F32)                                               \
    GPUMEM_WGMMA_ASM(n, "k8.f32.tf32.tf32", descriptors, flag, "")
// clang-format on

// Starts d = a * b, plus d if `accumulate`, over 32 bytes of K. `a` and `b` are matrix descriptors.
template <Dtype Type, Major OrderA, Major OrderB, u32 N>
GPUMEM_DEVICE void wgmma(WgmmaAccumulator<N>& d, u64 a, u64 b, bool accumulate) {
  static_assert(N == 64 || N == 128 || N == 192 || N == 256, "N is 64, 128, 192 or 256");
  static_assert(size_of(Type) == 2 || (OrderA == Major::K && OrderB == Major::K),
                "wgmma reads MN-major operands only in 16-bit types");
  auto& v = d.values;
  GPUMEM_WGMMA_IF_WIDTH(64, "%32, %33", "%34", "%35, %36");
  GPUMEM_WGMMA_IF_WIDTH(128, "%64, %65", "%66", "%67, %68");
  GPUMEM_WGMMA_IF_WIDTH(192, "%96, %97", "%98", "%99, %100");
  GPUMEM_WGMMA_IF_WIDTH(256, "%128, %129", "%130", "%131, %132");
}

#undef GPUMEM_WGMMA_IF_WIDTH
#undef GPUMEM_WGMMA_ASM
#undef GPUMEM_OPERANDS_64
#undef GPUMEM_OPERANDS_128
#undef GPUMEM_OPERANDS_192
#undef GPUMEM_OPERANDS_256
#undef GPUMEM_REGISTERS_64
#undef GPUMEM_REGISTERS_128
#undef GPUMEM_REGISTERS_192
#undef GPUMEM_REGISTERS_256
#undef GPUMEM_BIND_16
#undef GPUMEM_BIND_4

}  // namespace gpumem
