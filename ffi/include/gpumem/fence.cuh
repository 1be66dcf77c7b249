// Fences between ordinary memory accesses and those that take another path to memory.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/detail/require.cuh"

namespace gpumem {

// Makes this thread's shared-memory stores visible to TMA and the tensor cores. Every writer
// fences, then synchronises with the thread that starts the asynchronous read.
template <class Target = detail::Target>
GPUMEM_DEVICE void fence_async_view_proxy() {
  detail::require_sm90<Target>();
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Orders this thread's accesses to one place in memory through two different virtual addresses,
// such as a multimem address and the ordinary address of this GPU's copy (sm_80).
GPUMEM_DEVICE void fence_proxy_alias() { asm volatile("fence.proxy.alias;" ::: "memory"); }

// Publishes this thread's mbarrier initialisations. Follow it with a cluster barrier.
template <class Target = detail::Target>
GPUMEM_DEVICE void fence_mbarrier_init() {
  detail::require_sm90<Target>();
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Publishes this thread's edits to a tensor map in global memory.
template <class Target = detail::Target>
GPUMEM_DEVICE void fence_proxy_tensormap_generic_sys_release() {
  detail::require_sm90<Target>();
  asm volatile("fence.proxy.tensormap::generic.release.sys;" ::: "memory");
}

// Picks those edits up, before a copy uses `map`.
template <class Target = detail::Target>
GPUMEM_DEVICE void fence_proxy_tensormap_generic_sys_acquire(const void* map) {
  detail::require_sm90<Target>();
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(map) : "memory");
}

}  // namespace gpumem
