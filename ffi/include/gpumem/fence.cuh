// Fences between ordinary memory accesses and the asynchronous units.
#pragma once

#include "gpumem/common.cuh"

namespace gpumem {

// Makes this thread's shared-memory stores visible to TMA and the tensor cores. Every writer
// fences, then synchronises with the thread that starts the asynchronous read.
GPUMEM_DEVICE void fence_async_view_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Publishes this thread's mbarrier initialisations. Follow it with a cluster barrier.
GPUMEM_DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

}  // namespace gpumem
