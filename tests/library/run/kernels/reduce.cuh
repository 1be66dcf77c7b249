// Each of these reduces `rounds` rows of `x`, and gives every thread's result in `out`.
#pragma once

#include "gpumem/reduce.cuh"
#include "harness.cuh"

// The function x -> scale * x + shift, and a count of those composed in it.
struct Affine {
  u32 scale;
  u32 shift;
  u32 count;
};

// This does not commute, so it shows the order.
struct Compose {
  GPUMEM_DEVICE Affine operator()(Affine first, Affine then) const {
    return {then.scale * first.scale, then.scale * first.shift + then.shift,
            first.count + then.count};
  }
};

struct Rows {
  // The `threads` of each CTA take part, and the caller is `thread` among them.
  template <class T, class Reduce>
  GPUMEM_DEVICE void each(u32 thread, u32 threads, Reduce reduce) const {
#pragma unroll 1
    for (u32 round = 0; round < rounds; ++round) {
      // Each round has another slow warp, which the rest must neither miss nor overtake.
      fall_behind((blockIdx.x + thread / kWarpSize) % 3 == round % 3 ? 1 : 0);
      const u32 i = (round * gridDim.x + blockIdx.x) * threads + thread;
      static_cast<T*>(out)[i] = reduce(static_cast<const T*>(x)[i]);
    }
  }

  u32 rounds;
  const void* x;
  void* out;
};

template <class T, class Combine, u32 Lanes>
GPUMEM_DEVICE void over_lanes(Rows rows) {
  rows.each<T>(threadIdx.x, blockDim.x, [](T x) { return warp_reduce<Lanes>(x, Combine{}); });
}

// With a named barrier, the CTA has one more warp, which comes first and takes no part.
template <class T, class Combine, u32 Warps, u32 BarrierId>
GPUMEM_DEVICE void over_cta(Rows rows) {
  __shared__ CtaReduction<T, Warps, BarrierId> reduction;
  if constexpr (BarrierId == 0) {
    rows.each<T>(threadIdx.x, blockDim.x, [&](T x) { return reduction.reduce(x, Combine{}); });
  } else if (threadIdx.x >= kWarpSize) {
    const u32 thread = threadIdx.x - kWarpSize;
    rows.each<T>(thread, Warps * kWarpSize,
                 [&](T x) { return reduction.reduce(x, Combine{}, thread / kWarpSize); });
  }
}

// Each CTA exits straight after its last round.
template <class T, class Combine, u32 Warps, u32 Ctas>
GPUMEM_DEVICE void over_cluster(Rows rows) {
  __shared__ ClusterReduction<T, Warps, Ctas> reduction;
  if (threadIdx.x == 0) reduction.init();
  __syncwarp();
  cluster_sync_shared<detail::TargetOf<Ctas>>();
  rows.each<T>(threadIdx.x, blockDim.x, [&](T x) { return reduction.reduce(x, Combine{}); });
}
