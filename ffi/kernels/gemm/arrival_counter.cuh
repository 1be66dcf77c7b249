// Counts warps of any CTAs, in global memory that nobody has cleared.
//
// A word is a count only if its upper bits are a tag, made from its own address. Any other bits
// mean that nobody has arrived. Whoever learns that all have come removes the tag, so none outlives
// its launch. docs/internals/stream_k.md has the argument.
#pragma once

#include "gpumem/address_space.cuh"
#include "gpumem/common.cuh"
#include "gpumem/warp.cuh"

namespace gpumem::kernels {

// Whole warps call these. An arrival releases all that the warp has written, and a result of true
// acquires what the others released.
class ArrivalCounter {
 public:
  static constexpr u32 kMostArrivals = 15;

  GPUMEM_DEVICE explicit ArrivalCounter(u64* word)
      : address_(address_in<AddressSpace::GLOBAL>(word)) {}

  // Runs `write()`, and arrives. Returns whether this was the last of `arrivals`.
  GPUMEM_DEVICE bool arrive_after(auto write, u32 arrivals) const {
    const bool leads = lane_index() == 0;
    // The writes hide this load's latency.
    const u64 found = leads ? load_relaxed() : tag();
    write();
    // If the exchange fails, another warp has put the tag there.
    if (found - tag() > kMostArrivals) compare_and_swap(found, tag());
    __syncwarp();
    return close_if(leads && add_one() == tag() + arrivals - 1);
  }

  // Looks up to `looks` times for `arrivals`, after which no more may come. It does not arrive.
  GPUMEM_DEVICE bool reaches(u32 arrivals, u32 looks) const {
    // A loop of one lane would make ptxas treat the whole kernel as divergent, which slows wgmma.
#pragma unroll 1
    for (; looks > 0; --looks) {
      if (close_if(lane_index() == 0 && load_acquire() == tag() + arrivals)) return true;
    }
    return false;
  }

 private:
  // Arbitrary bits, but for the count's. An address leaves the top ones alone, so no tag is 0.
  static constexpr u64 kSalt = 0xB5C3'7FA9'61D4'E2F0;

  GPUMEM_DEVICE u64 tag() const { return kSalt ^ address_ << 1; }

  // Takes lane 0's finding to the others, and orders their reads after its acquire.
  GPUMEM_DEVICE bool close_if(bool all_came) const {
    if (all_came) asm volatile("st.relaxed.gpu.global.u64 [%0], 0;" ::"l"(address_) : "memory");
    __syncwarp();
    return warp_uniform(all_came ? 1 : 0) != 0;
  }

  GPUMEM_DEVICE u64 load_relaxed() const {
    u64 word;
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(address_) : "memory");
    return word;
  }

  GPUMEM_DEVICE u64 load_acquire() const {
    u64 word;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(address_) : "memory");
    return word;
  }

  GPUMEM_DEVICE void compare_and_swap(u64 expected, u64 desired) const {
    asm volatile("atom.relaxed.gpu.global.cas.b64 %0, [%1], %0, %2;"
                 : "+l"(expected)
                 : "l"(address_), "l"(desired)
                 : "memory");
  }

  GPUMEM_DEVICE u64 add_one() const {
    u64 word;
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;"
                 : "=l"(word)
                 : "l"(address_)
                 : "memory");
    return word;
  }

  u64 address_;
};

}  // namespace gpumem::kernels
