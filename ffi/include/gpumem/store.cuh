// Vector stores to any address space that can be written (sm_80).
#pragma once

#include "gpumem/address_space.cuh"
#include "gpumem/common.cuh"
#include "gpumem/detail/ptx_text.cuh"
#include "gpumem/options.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/vector.cuh"

namespace gpumem {

// Stores up to 16 bytes at once, to an address aligned to that. An assignment would not do: the
// compiler may split one whose value was put together from its elements.
template <AddressSpace Space, class T>
GPUMEM_DEVICE void store(T* destination, const T& value) {
  static_assert(is_power_of_two(sizeof(T)), "a stored value's size is a power of two");
  static_assert(Space != AddressSpace::CONSTANT, "constant memory cannot be written");
  constexpr detail::PtxText kSpace = detail::spell(Space);
  const u64 address = address_in<Space>(destination);
  if constexpr (sizeof(T) == 1) {
    asm volatile("st%0.u8 [%1], %2;" ::GPUMEM_TEXT(kSpace), "l"(address),
                 "h"(u16{bit_cast<u8>(value)})
                 : "memory");
  } else if constexpr (sizeof(T) == 2) {
    asm volatile("st%0.u16 [%1], %2;" ::GPUMEM_TEXT(kSpace), "l"(address), "h"(bit_cast<u16>(value))
                 : "memory");
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("st%0.u32 [%1], %2;" ::GPUMEM_TEXT(kSpace), "l"(address), "r"(bit_cast<u32>(value))
                 : "memory");
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("st%0.u64 [%1], %2;" ::GPUMEM_TEXT(kSpace), "l"(address), "l"(bit_cast<u64>(value))
                 : "memory");
  } else {
    const auto w = bit_cast<Vector<u32, sizeof(T) / sizeof(u32)>>(value);
#pragma unroll
    for (u32 i = 0; i < sizeof(T) / sizeof(u32); i += 4) {
      asm volatile("st%0.v4.u32 [%1], {%2, %3, %4, %5};"
                   :
                   : GPUMEM_TEXT(kSpace), "l"(address + i * sizeof(u32)), "r"(w[i]), "r"(w[i + 1]),
                     "r"(w[i + 2]), "r"(w[i + 3])
                   : "memory");
    }
  }
}

// The same, to global memory.
template <class T>
GPUMEM_DEVICE void store(T* destination, const T& value) {
  store<AddressSpace::GLOBAL>(destination, value);
}

}  // namespace gpumem
