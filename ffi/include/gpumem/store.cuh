// Vector stores to global memory (sm_80).
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/vector.cuh"

namespace gpumem {

// Stores up to 16 bytes at once, to an address aligned to that. An assignment would not do: the
// compiler may split one whose value was put together from its elements.
template <class T>
GPUMEM_DEVICE void store(T* destination, const T& value) {
  static_assert(is_power_of_two(sizeof(T)), "a stored value's size is a power of two");
  const u64 address = global_address(destination);
  if constexpr (sizeof(T) == 1) {
    asm volatile("st.global.u8 [%0], %1;" ::"l"(address), "h"(u16{bit_cast<u8>(value)}) : "memory");
  } else if constexpr (sizeof(T) == 2) {
    asm volatile("st.global.u16 [%0], %1;" ::"l"(address), "h"(bit_cast<u16>(value)) : "memory");
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("st.global.u32 [%0], %1;" ::"l"(address), "r"(bit_cast<u32>(value)) : "memory");
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("st.global.u64 [%0], %1;" ::"l"(address), "l"(bit_cast<u64>(value)) : "memory");
  } else {
    const auto w = bit_cast<Vector<u32, sizeof(T) / sizeof(u32)>>(value);
#pragma unroll
    for (u32 i = 0; i < sizeof(T) / sizeof(u32); i += 4) {
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                   :
                   : "l"(address + i * sizeof(u32)), "r"(w[i]), "r"(w[i + 1]), "r"(w[i + 2]),
                     "r"(w[i + 3])
                   : "memory");
    }
  }
}

}  // namespace gpumem
