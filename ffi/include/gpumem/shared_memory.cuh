// The addresses that PTX takes, dynamic shared memory, and moving register fragments through it.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/detail/ptx_text.cuh"
#include "gpumem/detail/require.cuh"

namespace gpumem {

// A 128-byte swizzle repeats every 1024 bytes; no tile needs more alignment.
inline constexpr u32 kMaxSharedAlignment = 1024;

// The base of dynamic shared memory. The launch must provide at least sizeof(T) bytes.
template <class T>
GPUMEM_DEVICE T* external_memory() {
  static_assert(alignof(T) <= kMaxSharedAlignment, "shared memory is aligned to 1024 bytes");
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): shared memory is never initialised.
  extern __shared__ __align__(kMaxSharedAlignment) u8 gpumem_dynamic_shared[];
  return reinterpret_cast<T*>(gpumem_dynamic_shared);
}

// The 32-bit address that PTX instructions take for this CTA's shared memory.
GPUMEM_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// The address of the same place in CTA `rank`, for instructions on `shared::cluster`.
template <class Target = detail::Target>
GPUMEM_DEVICE u32 shared_address_in_cta(const void* pointer, u32 rank) {
  detail::require_sm90<Target>();
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(mapped)
      : "r"(shared_address(pointer)), "r"(rank));
  return mapped;
}

GPUMEM_DEVICE u64 global_address(const void* pointer) { return __cvta_generic_to_global(pointer); }

// Stores four 8x8 matrices of 16-bit elements, one per word. Lane l passes the address of row
// l % 8 of matrix l / 8. The whole warp calls it. With `Transposed`, each is stored transposed.
template <bool Transposed = false, class Target = detail::Target>
GPUMEM_DEVICE void store_matrix_x4(void* row, u32 m0, u32 m1, u32 m2, u32 m3) {
  detail::require_sm90<Target>();
  asm volatile("stmatrix.sync.aligned.m8n8.x4%5.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(shared_address(row)), "r"(m0), "r"(m1), "r"(m2), "r"(m3),
                 GPUMEM_TEXT(detail::only_if(Transposed, ".trans"))
               : "memory");
}

// The reverse, from sm_80 on.
template <bool Transposed = false>
GPUMEM_DEVICE void load_matrix_x4(u32 (&matrices)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4%5.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row_address), GPUMEM_TEXT(detail::only_if(Transposed, ".trans"))
               : "memory");
}

GPUMEM_DEVICE void store_shared_word(void* destination, u32 word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(shared_address(destination)), "r"(word) : "memory");
}

// The words may hold any bits. They are typed as float32 so that the PTX verifier can follow them.
GPUMEM_DEVICE void store_shared_pair(void* destination, u32 first, u32 second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};"
               :
               : "r"(shared_address(destination)), "r"(first), "r"(second)
               : "memory");
}

}  // namespace gpumem
