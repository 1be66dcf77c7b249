// TMA: one thread moves a whole box between a global tensor and shared memory.
//
// Coordinates go innermost first. Elements outside the tensor load as zero and are not stored; a
// barrier is credited with the whole box all the same. The shared tile is aligned to 128 bytes, or
// to 1024 with a 128-byte swizzle.
//
// EVICT_NORMAL emits no cache hint. An explicit evict_normal policy is not free: it slows a GEMM
// without multicast by a sixth on an H100.
#pragma once

#include "gpumem/cache_eviction.cuh"
#include "gpumem/common.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/shared_memory.cuh"

namespace gpumem {

inline constexpr u32 kMaxTensorRank = 5;

// The driver's CUtensorMap. Take it as a `const __grid_constant__` kernel parameter.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Hides the latency of the first copy's fetch of the map.
GPUMEM_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// PTX spells the rank in the opcode and in the length of the coordinate list, and a cache hint in
// the opcode and as a last operand. The coordinates are operands %0 to %4 and the hint is %5; the
// caller's start at %6. Its operand text `before` and `after` goes round the coordinates.
// clang-format off
#define GPUMEM_TENSOR_ASM_WITH(text, policy, ...)                                             \
  asm volatile(text                                                                           \
               :                                                                              \
               : "r"(coords[0]), "r"(coords[1 % Rank]), "r"(coords[2 % Rank]),                \
                 "r"(coords[3 % Rank]), "r"(coords[4 % Rank]), "l"(policy), __VA_ARGS__       \
               : "memory")
#define GPUMEM_TENSOR_ASM_IF_RANK(rank, list, qualifiers, before, after, ...)                 \
  if constexpr (Rank == (rank) && Eviction == CacheEviction::EVICT_NORMAL)                    \
    GPUMEM_TENSOR_ASM_WITH("cp.async.bulk.tensor." #rank "d" qualifiers " "                   \
                           before list after ";", u64{0}, __VA_ARGS__);                       \
  else if constexpr (Rank == (rank))                                                          \
    GPUMEM_TENSOR_ASM_WITH("cp.async.bulk.tensor." #rank "d" qualifiers ".L2::cache_hint "    \
                           before list after ", %5;", l2_cache_policy<Eviction>(), __VA_ARGS__)
#define GPUMEM_TENSOR_ASM(...)                                                                \
  static_assert(Rank >= 1 && Rank <= kMaxTensorRank, "a tensor map has rank 1 to 5");         \
  GPUMEM_TENSOR_ASM_IF_RANK(1, "{%0}", __VA_ARGS__);                                          \
  GPUMEM_TENSOR_ASM_IF_RANK(2, "{%0, %1}", __VA_ARGS__);                                      \
  GPUMEM_TENSOR_ASM_IF_RANK(3, "{%0, %1, %2}", __VA_ARGS__);                                  \
  GPUMEM_TENSOR_ASM_IF_RANK(4, "{%0, %1, %2, %3}", __VA_ARGS__);                              \
  GPUMEM_TENSOR_ASM_IF_RANK(5, "{%0, %1, %2, %3, %4}", __VA_ARGS__)
// clang-format on

// Loads the box at `coords` and credits its bytes to `barrier`.
template <CacheEviction Eviction = CacheEviction::EVICT_NORMAL, u32 Rank>
GPUMEM_DEVICE void cp_async_bulk_tensor_shared_cluster_global(void* destination,
                                                              const TensorMap& map,
                                                              Mbarrier& barrier,
                                                              const i32 (&coords)[Rank]) {
  GPUMEM_TENSOR_ASM(".shared::cluster.global.tile.mbarrier::complete_tx::bytes", "[%6], [%7, ",
                    "], [%8]", "r"(shared_address(destination)), "l"(&map), "r"(barrier.address()));
}

// Reads the box once and delivers it, and the credit, to the same offsets in every CTA whose rank
// is a set bit of `cta_mask`.
template <CacheEviction Eviction = CacheEviction::EVICT_NORMAL, u32 Rank>
GPUMEM_DEVICE void cp_async_bulk_tensor_shared_cluster_global_multicast(void* destination,
                                                                        const TensorMap& map,
                                                                        Mbarrier& barrier,
                                                                        const i32 (&coords)[Rank],
                                                                        u16 cta_mask) {
  GPUMEM_TENSOR_ASM(".shared::cluster.global.tile.mbarrier::complete_tx::bytes.multicast::cluster",
                    "[%6], [%7, ", "], [%8], %9", "r"(shared_address(destination)), "l"(&map),
                    "r"(barrier.address()), "h"(cta_mask));
}

// Stores a box at `coords`, none of them negative. It completes through bulk_group.cuh.
template <CacheEviction Eviction = CacheEviction::EVICT_NORMAL, u32 Rank>
GPUMEM_DEVICE void cp_async_bulk_tensor_global_shared_cta(const void* source, const TensorMap& map,
                                                          const i32 (&coords)[Rank]) {
  GPUMEM_TENSOR_ASM(".global.shared::cta.tile.bulk_group", "[%6, ", "], [%7]", "l"(&map),
                    "r"(shared_address(source)));
}

#undef GPUMEM_TENSOR_ASM
#undef GPUMEM_TENSOR_ASM_IF_RANK
#undef GPUMEM_TENSOR_ASM_WITH

}  // namespace gpumem
