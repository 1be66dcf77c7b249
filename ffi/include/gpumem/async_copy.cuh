// Each thread's own asynchronous copies from global to shared memory (sm_80).
//
// A thread waits only for its own copies. Reading another's also takes a barrier.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/detail/hinted_asm.cuh"
#include "gpumem/options.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/vector.cuh"

namespace gpumem {

struct AsyncCopyOptions {
  bool bypass_L1_16B = true;  // Smaller copies always pass through L1.
  u32 l2_prefetch = 0;        // 0, 64, 128 or 256 bytes
  CacheEviction eviction_policy = CacheEviction::EVICT_NORMAL;
  Fill fill = Fill::ZERO;  // For the bytes past `src_size`.
};

namespace detail {

// With an L2 policy, ptxas 13.0 emits an illegal instruction from sm_90 on if it can split the
// shared address into a uniform part and a thread's own. It cannot tell that this XOR is with zero.
GPUMEM_DEVICE u32 indivisible(u32 address) {
  u32 this_lane;
  u32 lower_lanes;
  asm("mov.u32 %0, %%lanemask_eq;" : "=r"(this_lane));
  asm("mov.u32 %0, %%lanemask_lt;" : "=r"(lower_lanes));
  return address ^ (this_lane & lower_lanes);
}

// One of the mbarrier's arrivals, made once this thread's copies so far have landed.
GPUMEM_DEVICE void arrive_after_async_copies(u32 barrier_address) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier_address) : "memory");
}

// The instruction itself, which always fills with zeros.
template <u32 Bytes, AsyncCopyOptions Options>
GPUMEM_DEVICE void cp_async(void* destination, const void* source, u32 src_size) {
  constexpr PtxText kLevel = Bytes == 16 && Options.bypass_L1_16B ? ".cg" : ".ca";
  u32 to = shared_address(destination);
  if constexpr (Options.eviction_policy != CacheEviction::EVICT_NORMAL) to = indivisible(to);
  GPUMEM_HINTED_ASM(Options.eviction_policy, "cp.async%1.shared.global", "%2", "[%3], [%4], %5, %6",
                    GPUMEM_TEXT(kLevel), GPUMEM_TEXT(spell_l2_prefetch(Options.l2_prefetch)),
                    "r"(to), "l"(global_address(source)), "n"(Bytes), "r"(src_size));
}

// A copy that the source's edge cuts short, with a fill other than zero.
template <u32 Bytes, AsyncCopyOptions Options>
GPUMEM_DEVICE void copy_edge(u8* destination, const u8* source, u32 src_size) {
  constexpr u32 kWord = sizeof(u32);
  constexpr u8 kNanByte = 0xFF;  // A float of any width is NaN if all its bits are set.
  u32 i = 0;
#pragma unroll 1
  for (; i + kWord <= src_size; i += kWord) {
    cp_async<kWord, Options>(destination + i, source + i, kWord);
  }
#pragma unroll 1
  for (; i < src_size; ++i) destination[i] = source[i];
  if constexpr (Options.fill == Fill::NOT_A_NUMBER) {
#pragma unroll 1
    for (; i < Bytes; ++i) destination[i] = kNanByte;
  }
}

}  // namespace detail

// Copies the first `src_size` of `Bytes` bytes, and treats the rest as `Options.fill` says. Both
// addresses are aligned to `Bytes`.
//
// The hardware fills only with zeros. With another fill, a copy that is cut short takes several
// instructions, some of them ordinary stores.
template <u32 Bytes, AsyncCopyOptions Options = AsyncCopyOptions{}>
GPUMEM_DEVICE void async_copy(void* destination, const void* source, u32 src_size = Bytes) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16, "async_copy moves 4, 8 or 16 bytes");
  static_assert(detail::is_l2_prefetch(Options.l2_prefetch), "l2_prefetch is 0, 64, 128 or 256");
  if (Options.fill == Fill::ZERO || src_size == Bytes) {
    detail::cp_async<Bytes, Options>(destination, source, src_size);
  } else {
    detail::copy_edge<Bytes, Options>(static_cast<u8*>(destination), static_cast<const u8*>(source),
                                      src_size);
  }
}

// Copies 16 bytes if `predicate` holds, and otherwise stores `fill` in each element.
template <u32 Bytes, AsyncCopyOptions Options = AsyncCopyOptions{}, class T>
GPUMEM_DEVICE void async_copy(T* destination, const T* source, bool predicate, T fill) {
  static_assert(Bytes == 16, "a fill other than zero needs a 16-byte copy");
  static_assert(sizeof(T) <= 4, "a fill other than zero needs elements of at most 4 bytes");
  static_assert(Options.fill == Fill::ZERO,
                "async_copy takes a Fill or a value to fill with, not both");
  if (predicate) {
    async_copy<Bytes, Options>(destination, source);
  } else {
    Vector<T, sizeof(u32) / sizeof(T)> word;
    for (T& element : word.elements) element = fill;
    asm volatile("st.shared.v4.b32 [%0], {%1, %1, %1, %1};"
                 :
                 : "r"(shared_address(destination)), "r"(bit_cast<u32>(word))
                 : "memory");
  }
}

GPUMEM_DEVICE void async_copy_commit_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Blocks until all but the newest `Pending` groups have landed.
template <u32 Pending>
GPUMEM_DEVICE void async_copy_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Commits, then waits for every group.
GPUMEM_DEVICE void async_copy_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace gpumem
