// Vector loads from any address space, with control of global memory's caches (sm_80).
#pragma once

#include "gpumem/address_space.cuh"
#include "gpumem/common.cuh"
#include "gpumem/detail/require.cuh"
#include "gpumem/options.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/vector.cuh"

namespace gpumem {

// PTX's cache operators: none, .ca, .cg, .cs, .lu and .cv.
enum class CacheOperation : u8 { DEFAULT, ALWAYS, GLOBAL, STREAMING, LAST_USE, VOLATILE };

struct LoadOptions {
  u32 width = 1;           // In elements.
  bool read_only = false;  // Nothing writes the data while the kernel runs.
  u32 prefetch_size = 0;   // Into L2: 0, 64, 128 or 256 bytes.
  CacheOperation cache_policy = CacheOperation::DEFAULT;
  CacheEviction eviction_policy = CacheEviction::EVICT_NORMAL;  // In L1.
  u32 alignment = 0;  // Of the address, in bytes. 0 means the vector's size.
  AddressSpace address_space = AddressSpace::GLOBAL;
};

namespace detail {

template <u32 Bytes, PtxText Qualifiers>
GPUMEM_DEVICE Vector<u8, Bytes> load_piece(u64 address) {
  constexpr u32 kWords = ceil_div(Bytes, sizeof(u32));
  Vector<u32, kWords> w;
  if constexpr (Bytes <= 4) {
    asm volatile("ld%2.u%3 %0, [%1];"
                 : "=r"(w[0])
                 : "l"(address), GPUMEM_TEXT(Qualifiers), GPUMEM_TEXT(decimal(8 * Bytes))
                 : "memory");
  } else if constexpr (Bytes == 8) {
    asm volatile("ld%3.v2.u32 {%0, %1}, [%2];"
                 : "=r"(w[0]), "=r"(w[1])
                 : "l"(address), GPUMEM_TEXT(Qualifiers)
                 : "memory");
  } else if constexpr (Bytes == 16) {
    asm volatile("ld%5.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(address), GPUMEM_TEXT(Qualifiers)
                 : "memory");
  } else {
    asm volatile("ld%9.v8.u32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]), "=r"(w[4]), "=r"(w[5]),
                   "=r"(w[6]), "=r"(w[7])
                 : "l"(address), GPUMEM_TEXT(Qualifiers)
                 : "memory");
  }
  Vector<u8, Bytes> piece;
  memcpy(&piece, &w, Bytes);
  return piece;
}

}  // namespace detail

// Uses the widest accesses that the alignment and the architecture allow: 16 bytes, or in global
// memory 32 from sm_100 on.
template <LoadOptions Options = LoadOptions{}, class T>
GPUMEM_DEVICE Vector<T, Options.width> load(const T* source) {
  using enum CacheOperation;
  constexpr bool kIsGlobal = Options.address_space == AddressSpace::GLOBAL;
  constexpr bool kEvicts = Options.eviction_policy != CacheEviction::EVICT_NORMAL;
  static_assert(is_power_of_two(sizeof(T)), "an element's size is a power of two");
  static_assert(Options.alignment == 0 || is_power_of_two(Options.alignment),
                "alignment is a power of two");
  static_assert(detail::is_l2_prefetch(Options.prefetch_size),
                "prefetch_size is 0, 64, 128 or 256");
  static_assert(
      !Options.read_only || (Options.cache_policy != LAST_USE && Options.cache_policy != VOLATILE),
      "a read_only load cannot be LAST_USE or VOLATILE");
  static_assert(Options.cache_policy == DEFAULT || !kEvicts,
                "a load takes a cache_policy or an eviction_policy, not both");
  static_assert(kIsGlobal || (!Options.read_only && Options.prefetch_size == 0 &&
                              Options.cache_policy == DEFAULT && !kEvicts),
                "read_only, prefetch_size and the cache policies need the GLOBAL address space");

  constexpr detail::PtxText kQualifiers =
      detail::spell(Options.address_space) +
      detail::name_of(Options.cache_policy, "", ".ca", ".cg", ".cs", ".lu", ".cv") +
      detail::only_if(Options.read_only, ".nc") +
      detail::only_if(kEvicts, ".L1::" + detail::spell(Options.eviction_policy)) +
      detail::spell_l2_prefetch(Options.prefetch_size);
  constexpr u32 kBytes = sizeof(T) * Options.width;
  constexpr u32 kWidest = kIsGlobal && detail::Target::kSm >= 100 ? 32 : 16;
  // All are powers of two, so this is their minimum; gcd ignores an alignment of 0.
  constexpr u32 kPiece = gcd(gcd(kBytes, Options.alignment), kWidest);

  Vector<Vector<u8, kPiece>, kBytes / kPiece> pieces;
#pragma unroll
  for (u32 i = 0; i < kBytes / kPiece; ++i) {
    pieces[i] = detail::load_piece<kPiece, kQualifiers>(address_in<Options.address_space>(source) +
                                                        u64{i} * kPiece);
  }
  return bit_cast<Vector<T, Options.width>>(pieces);
}

}  // namespace gpumem
