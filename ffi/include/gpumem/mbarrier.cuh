// The shared-memory barrier that counts both arriving threads and delivered bytes.
//
// With GPUMEM_BARRIER_TIMEOUT_MS defined, a wait that lasts longer says which barrier it is on and
// stops the kernel, instead of hanging. The call that reports it makes ptxas serialise wgmma.
#pragma once

#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/detail/require.cuh"
#include "gpumem/shared_memory.cuh"

#if defined(GPUMEM_BARRIER_TIMEOUT_MS) && !defined(__CUDACC_RTC__)
#include <cassert>
#include <cstdio>
#endif

namespace gpumem {

// As a default argument, this records the caller's file and line. A function that waits takes one
// and passes it on, so that a timeout names the line of the kernel and not that of the library.
struct SourceLocation {
  static GPUMEM_CONSTEXPR SourceLocation here(const char* file = __builtin_FILE(),
                                              u32 line = __builtin_LINE()) {
    return {.file = file, .line = line};
  }

  const char* file;
  u32 line;
};

// A phase completes when all its arrivals and all the bytes it expects have come.
class alignas(8) Mbarrier {
 public:
  GPUMEM_DEVICE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  GPUMEM_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives on the same barrier in CTA `rank`, which must not have exited. It says "I have
  // finished reading": it does not publish this thread's writes to that CTA.
  template <class Target = detail::Target>
  GPUMEM_DEVICE void arrive_in_cta(u32 rank) {
    detail::require_sm90<Target>();
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];"
                 :
                 : "r"(shared_address_in_cta<Target>(&state_, rank))
                 : "memory");
  }

  template <class Target = detail::Target>
  GPUMEM_DEVICE void arrive_and_expect_bytes(u32 bytes) {
    detail::require_sm90<Target>();
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(address()), "r"(bytes)
                 : "memory");
  }

  template <class Target = detail::Target>
  GPUMEM_DEVICE void arrive_and_expect_bytes_in_cta(u32 bytes, u32 rank) {
    detail::require_sm90<Target>();
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;"
                 :
                 : "r"(shared_address_in_cta<Target>(&state_, rank)), "r"(bytes)
                 : "memory");
  }

  // Whether the latest phase with this parity is complete. On a new barrier, parity 1 is.
  template <class Target = detail::Target>
  GPUMEM_DEVICE bool try_wait(u32 parity) {
    detail::require_sm90<Target>();
    u32 complete;
    asm volatile(
        "{\n"
        ".reg .pred complete;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 complete, [%1], %2;\n"
        "selp.u32 %0, 1, 0, complete;\n"
        "}"
        : "=r"(complete)
        : "r"(address()), "r"(parity)
        : "memory");
    return complete != 0;
  }

  template <class Target = detail::Target>
  GPUMEM_DEVICE void wait(u32 parity,
                          [[maybe_unused]] SourceLocation caller = SourceLocation::here()) {
#ifdef GPUMEM_BARRIER_TIMEOUT_MS
    const u64 deadline = nanoseconds() + (GPUMEM_BARRIER_TIMEOUT_MS * 1'000'000ULL);
    while (!try_wait<Target>(parity)) {
      if (nanoseconds() > deadline) report_timeout<Target>(parity, caller);
    }
#else
    detail::require_sm90<Target>();
    // A loop in C++ would do, but the PTX verifier recognises only this form as a wait.
    asm volatile(
        "{\n"
        ".reg .pred complete;\n"
        "retry:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 complete, [%0], %1;\n"
        "@!complete bra retry;\n"
        "}"
        :
        : "r"(address()), "r"(parity)
        : "memory");
#endif
  }

  GPUMEM_DEVICE u32 address() const { return shared_address(&state_); }

 private:
  static GPUMEM_DEVICE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
  }

#ifdef GPUMEM_BARRIER_TIMEOUT_MS
  // A failed assertion, unlike a plain trap, makes the driver flush the kernel's printf output.
  template <class Target>
  GPUMEM_DEVICE void report_timeout(u32 parity, SourceLocation caller) const {
    if (elect_one_sync_with_mask<Target>(__activemask())) {
      printf(
          "gpumem: %s:%u: block (%u, %u, %u), thread (%u, %u, %u) timed out waiting for parity"
          " %u of the barrier at shared address %u\n",
          caller.file, caller.line, blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y,
          threadIdx.z, parity, address() & 0xFFFFFF);
#ifdef __CUDACC_RTC__
      __assertfail("a barrier wait timed out", caller.file, caller.line, "Mbarrier::wait", 1);
#else
      assert(!"a barrier wait timed out");
      __trap();
#endif
    }
  }
#endif

  u64 state_;
};

namespace detail {

// Acquires a stage on behalf of `caller`. A producer or consumer need not take a location.
template <class Role>
GPUMEM_DEVICE auto acquire_for(Role& role, [[maybe_unused]] SourceLocation caller) {
  if constexpr (requires { role.acquire(caller); }) {
    return role.acquire(caller);
  } else {
    return role.acquire();
  }
}

}  // namespace detail

}  // namespace gpumem
