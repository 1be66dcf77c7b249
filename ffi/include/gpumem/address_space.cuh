// The memories that a pointer can reach, for accesses that name one.
#pragma once

#include "gpumem/common.cuh"

namespace gpumem {

// A GENERIC access finds its memory from the address, at run time. CONSTANT holds the variables
// that are declared `__constant__`, and is read-only.
enum class AddressSpace : u8 { GENERIC, SHARED, GLOBAL, CONSTANT };

// The address that PTX instructions on `Space` take. `pointer` must point there.
template <AddressSpace Space>
GPUMEM_DEVICE u64 address_in(const void* pointer) {
  if constexpr (Space == AddressSpace::SHARED) {
    return __cvta_generic_to_shared(pointer);
  } else if constexpr (Space == AddressSpace::GLOBAL) {
    return __cvta_generic_to_global(pointer);
  } else if constexpr (Space == AddressSpace::CONSTANT) {
    return __cvta_generic_to_constant(pointer);
  } else {
    return reinterpret_cast<u64>(pointer);
  }
}

}  // namespace gpumem
