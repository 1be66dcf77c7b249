// Functions that take one instruction each. They are good to about 2^-22, and flush subnormal
// arguments and results to zero.
#pragma once

#include "gpumem/common.cuh"

namespace gpumem {

// NOLINTBEGIN(modernize-use-std-numbers): NVRTC has no <numbers>.
inline constexpr float kLog2e = 0x1.715476p0F;
inline constexpr float kLn2 = 0x1.62e43p-1F;
// NOLINTEND(modernize-use-std-numbers)
inline constexpr float kInfinity = __builtin_bit_cast(float, 0x7F800000U);

// exp(x) is fast_exp2(x * kLog2e).
GPUMEM_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

GPUMEM_DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

GPUMEM_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace gpumem
