// The 16-bit floats, for storage: they convert to float exactly, and from it to nearest even.
#pragma once

#include "gpumem/common.cuh"

namespace gpumem {

struct BFloat16 {
  BFloat16() = default;
  GPUMEM_DEVICE explicit BFloat16(float value) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  }
  GPUMEM_DEVICE explicit operator float() const { return __uint_as_float(u32{bits} << 16); }

  u16 bits;
};

struct Float16 {
  Float16() = default;
  GPUMEM_DEVICE explicit Float16(float value) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  }
  GPUMEM_DEVICE explicit operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }

  u16 bits;
};

}  // namespace gpumem
