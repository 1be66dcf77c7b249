// Address permutations that spread the rows of a shared tile over the banks.
#pragma once

#include "gpumem/common.cuh"

namespace gpumem {

// XORs the `Bits` bits that start at `Base + Shift` into those that start at `Base`.
template <u32 Bits, u32 Base, u32 Shift>
struct Swizzle {
  static_assert(Shift >= Bits, "a swizzle's source and target bits must not overlap");

  static GPUMEM_CONSTEXPR u32 apply(u32 offset) {
    return offset ^ ((offset >> Shift) & (((1U << Bits) - 1) << Base));
  }
};

// TMA's 128-byte mode, on byte offsets: eight rows of 128 bytes form one 1024-byte atom.
using Swizzle128B = Swizzle<3, 4, 3>;
inline constexpr u32 kSwizzleRowBytes = 128;
inline constexpr u32 kSwizzleAtomRows = 8;
inline constexpr u32 kSwizzleAtomBytes = kSwizzleAtomRows * kSwizzleRowBytes;

}  // namespace gpumem
