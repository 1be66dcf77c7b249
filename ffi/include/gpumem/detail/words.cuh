// Any small value as the 32-bit registers that instructions take.
#pragma once

#include "gpumem/common.cuh"

namespace gpumem::detail {

// It has T's size, and the widest alignment that this size allows.
template <class T>
struct alignas(gcd(sizeof(T), 16)) WordsOf {
  static_assert(sizeof(T) % 4 == 0, "the value's size must be a multiple of 4 bytes");
  static constexpr u32 kCount = sizeof(T) / 4;

  u32 words[kCount];
};

}  // namespace gpumem::detail
