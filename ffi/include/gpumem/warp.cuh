// A thread's place in its CTA, which must be one-dimensional, and a role's barrier and registers.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/detail/require.cuh"

namespace gpumem {

GPUMEM_DEVICE u32 lane_index() { return threadIdx.x % kWarpSize; }

// Returns lane 0's value. The shuffle proves to the compiler that it is the same across the warp,
// so that what is derived from it (descriptors, TMA coordinates) can stay in uniform registers.
GPUMEM_DEVICE u32 warp_uniform(u32 value) { return __shfl_sync(~0U, value, 0); }

GPUMEM_DEVICE u32 warp_index() { return warp_uniform(threadIdx.x / kWarpSize); }

// A barrier among `Warps` whole warps. `Id` names it; __syncthreads() has 0.
template <u32 Id, u32 Warps>
GPUMEM_DEVICE void sync_warps() {
  static_assert(Id >= 1 && Id < 16, "a named barrier's id is 1 to 15");
  asm volatile("bar.sync %0, %1;" ::"n"(Id), "n"(Warps * kWarpSize) : "memory");
}

// Hands registers back to the CTA, leaving `Count` per thread. The whole warpgroup calls it.
template <u32 Count>
GPUMEM_DEVICE void warpgroup_release_registers() {
  static_assert(Count >= 24 && Count <= 256 && Count % 8 == 0,
                "a register count is a multiple of 8 from 24 to 256");
  detail::require_sm90a<detail::TargetOf<Count>>();
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

// Blocks until other warpgroups have released enough for `Count` per thread.
template <u32 Count>
GPUMEM_DEVICE void warpgroup_claim_registers() {
  static_assert(Count >= 24 && Count <= 256 && Count % 8 == 0,
                "a register count is a multiple of 8 from 24 to 256");
  detail::require_sm90a<detail::TargetOf<Count>>();
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace gpumem
