// One thread moves a contiguous run of bytes, with no tensor map (sm_90).
//
// Addresses are aligned to 16 bytes, and sizes are multiples of 16.
#pragma once

#include "gpumem/bulk_group.cuh"
#include "gpumem/common.cuh"
#include "gpumem/detail/hinted_asm.cuh"
#include "gpumem/detail/require.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/options.cuh"
#include "gpumem/shared_memory.cuh"

namespace gpumem {

// Global to shared. `barrier` is credited with the bytes, and must be told to expect them.
template <CacheEviction Eviction = CacheEviction::EVICT_NORMAL, class Target = detail::Target>
GPUMEM_DEVICE void cp_async_bulk_shared_cluster_global(void* destination, const void* source,
                                                       u32 bytes, Mbarrier& barrier) {
  detail::require_sm90<Target>();
  GPUMEM_HINTED_ASM(Eviction, "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes",
                    "", "[%1], [%2], %3, [%4]", "r"(shared_address(destination)),
                    "l"(global_address(source)), "r"(bytes), "r"(barrier.address()));
}

// Shared to global. The source's writers call fence_async_view_proxy first. It completes through
// a bulk group.
template <CacheEviction Eviction = CacheEviction::EVICT_NORMAL, class Target = detail::Target>
GPUMEM_DEVICE void cp_async_bulk_global_shared_cta(void* destination, const void* source,
                                                   u32 bytes) {
  detail::require_sm90<Target>();
  GPUMEM_HINTED_ASM(Eviction, "cp.async.bulk.global.shared::cta.bulk_group", "", "[%1], [%2], %3",
                    "l"(global_address(destination)), "r"(shared_address(source)), "r"(bytes));
}

// Shared to the shared memory of CTA `rank`, which is not the caller's. `destination` and `barrier`
// point into the caller's, and name the same places there. The source's writers call
// fence_async_view_proxy first.
//
// Only the receiver's barrier shows that the copy is over. The sender must not change the source,
// or exit, until it has heard from the receiver, as through a cluster barrier.
template <class Target = detail::Target>
GPUMEM_DEVICE void cp_async_bulk_shared_cluster_shared_cta(void* destination, const void* source,
                                                           u32 bytes, Mbarrier& barrier, u32 rank) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(shared_address_in_cta<Target>(destination, rank)), "r"(shared_address(source)),
        "r"(bytes), "r"(shared_address_in_cta<Target>(&barrier, rank))
      : "memory");
}

// Asks L2 to fetch the bytes. It is only a hint.
template <CacheEviction Eviction = CacheEviction::EVICT_NORMAL, class Target = detail::Target>
GPUMEM_DEVICE void cp_async_bulk_prefetch(const void* source, u32 bytes) {
  detail::require_sm90<Target>();
  GPUMEM_HINTED_ASM(Eviction, "cp.async.bulk.prefetch.L2.global", "", "[%1], %2",
                    "l"(global_address(source)), "r"(bytes));
}

// Like cp_async_bulk_global_shared_cta, but folds each element into the destination atomically.
template <ReduceOp Op, Dtype Type, CacheEviction Eviction = CacheEviction::EVICT_NORMAL,
          class Target = detail::Target>
GPUMEM_DEVICE void cp_async_bulk_reduce_global_shared_cta(void* destination, const void* source,
                                                          u32 bytes) {
  detail::require_sm90<Target>();
  detail::check_reduction<Op, Type>();
  static_assert(size_of(Type) > 1, "bulk reductions have no fp8 form");
  constexpr detail::PtxText kReduction =
      detail::spell(Op) + detail::only_if(Op == ReduceOp::ADD && size_of(Type) == 2, ".noftz") +
      detail::spell(Type, Op);
  GPUMEM_HINTED_ASM(Eviction, "cp.reduce.async.bulk.global.shared::cta.bulk_group", "%1",
                    "[%2], [%3], %4", GPUMEM_TEXT(kReduction), "l"(global_address(destination)),
                    "r"(shared_address(source)), "r"(bytes));
}

}  // namespace gpumem
