// Hints on how long the caches should keep what an instruction touches.
#pragma once

#include "gpumem/common.cuh"

namespace gpumem {

enum class CacheEviction : u8 {
  EVICT_NORMAL = 0,
  EVICT_FIRST = 1,
  EVICT_LAST = 2,
  EVICT_UNCHANGED = 3,
  NO_ALLOCATE = 4,
};

// The 64-bit operand of `.L2::cache_hint`.
template <CacheEviction Eviction>
GPUMEM_DEVICE u64 l2_cache_policy() {
  static_assert(Eviction != CacheEviction::NO_ALLOCATE, "L2 has no NO_ALLOCATE policy");
  u64 policy;
  if constexpr (Eviction == CacheEviction::EVICT_FIRST) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else if constexpr (Eviction == CacheEviction::EVICT_LAST) {
    asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
  } else if constexpr (Eviction == CacheEviction::EVICT_UNCHANGED) {
    asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

}  // namespace gpumem
