// The shared-memory barrier that counts both arriving threads and delivered bytes.
//
// Define GPUMEM_BARRIER_TIMEOUT_MS to make a wait that lasts longer trap instead of hanging.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/shared_memory.cuh"

namespace gpumem {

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

  // Arrives on this barrier's twin in CTA `rank`, which must not have exited. It says "I have
  // finished reading": it does not publish this thread's writes to that CTA.
  GPUMEM_DEVICE void arrive_in_cta(u32 rank) {
    u32 twin;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(twin) : "r"(address()), "r"(rank));
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(twin) : "memory");
  }

  GPUMEM_DEVICE void arrive_and_expect_bytes(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(address()), "r"(bytes)
                 : "memory");
  }

  // Whether the latest phase with this parity is complete. On a new barrier, parity 1 is.
  GPUMEM_DEVICE bool try_wait(u32 parity) {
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

  GPUMEM_DEVICE void wait(u32 parity) {
#ifdef GPUMEM_BARRIER_TIMEOUT_MS
    const u64 deadline = nanoseconds() + (GPUMEM_BARRIER_TIMEOUT_MS * 1'000'000ULL);
    while (!try_wait(parity)) {
      // With no debugger attached this is a trap. `trap` itself makes ptxas ignore setmaxnreg.
      if (nanoseconds() > deadline) asm volatile("brkpt;");
    }
#else
    while (!try_wait(parity)) {
    }
#endif
  }

  GPUMEM_DEVICE u32 address() const { return shared_address(&state_); }

 private:
  static GPUMEM_DEVICE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
  }

  u64 state_;
};

}  // namespace gpumem
