// The 16-bit floats, for storage: they convert to float exactly, and from it to nearest even.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/vector.cuh"

namespace gpumem {

struct BFloat16 {
  BFloat16() = default;
  GPUMEM_DEVICE explicit BFloat16(float value) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  }
  GPUMEM_DEVICE explicit operator float() const { return __uint_as_float(u32{bits} << 16); }

  // Two elements in one register, with the first in its low half.
  static GPUMEM_DEVICE u32 pack(float first, float second) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
  }
  static GPUMEM_DEVICE Vector<float, 2> unpack(u32 pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
  }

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

  static GPUMEM_DEVICE u32 pack(float first, float second) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
  }
  static GPUMEM_DEVICE Vector<float, 2> unpack(u32 pair) {
    const auto halves = bit_cast<Vector<Float16, 2>>(pair);
    return {static_cast<float>(halves[0]), static_cast<float>(halves[1])};
  }

  u16 bits;
};

// These two convert a vector of BFloat16 or Float16, a register at a time.
template <class Half, u32 Width>
GPUMEM_DEVICE Vector<float, Width> to_floats(const Vector<Half, Width>& halves) {
  static_assert(sizeof(Half) == 2 && Width >= 2, "to_floats takes pairs of 16-bit floats");
  const auto pairs = bit_cast<Vector<u32, Width / 2>>(halves);
  Vector<float, Width> floats;
#pragma unroll
  for (u32 i = 0; i < Width; ++i) floats[i] = Half::unpack(pairs[i / 2])[i % 2];
  return floats;
}

template <class Half, u32 Width>
GPUMEM_DEVICE Vector<Half, Width> from_floats(const Vector<float, Width>& floats) {
  static_assert(sizeof(Half) == 2 && Width >= 2, "from_floats makes pairs of 16-bit floats");
  Vector<u32, Width / 2> pairs;
#pragma unroll
  for (u32 i = 0; i < Width / 2; ++i) pairs[i] = Half::pack(floats[2 * i], floats[2 * i + 1]);
  return bit_cast<Vector<Half, Width>>(pairs);
}

}  // namespace gpumem
