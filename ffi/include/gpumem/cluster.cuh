// Thread-block clusters: ranks, barriers, election and multicast masks.
#pragma once

#include "gpumem/common.cuh"

namespace gpumem {

GPUMEM_DEVICE u32 block_rank_in_cluster() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Whole warps arrive and wait, and every live thread of the cluster counts.
GPUMEM_DEVICE void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
}

// Arrives without releasing this thread's earlier writes.
GPUMEM_DEVICE void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

GPUMEM_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

GPUMEM_DEVICE void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

GPUMEM_DEVICE void cluster_sync_relaxed() {
  cluster_arrive_relaxed();
  cluster_wait();
}

// True in one lane, the same one on every call. The whole warp calls it.
GPUMEM_DEVICE bool elect_one_sync() {
  u32 elected;
  asm volatile(
      "{\n"
      ".reg .pred elected;\n"
      "elect.sync _|elected, 0xffffffff;\n"
      "selp.u32 %0, 1, 0, elected;\n"
      "}"
      : "=r"(elected));
  return elected != 0;
}

// The ranks along `Axis` through CTA (0, 0) of an X by Y cluster, as a multicast mask.
template <u32 X, u32 Y, u32 Axis>
GPUMEM_CONSTEXPR u16 cluster_mask_base() {
  static_assert(X >= 1 && Y >= 1 && X * Y <= 16, "a cluster holds 1 to 16 CTAs");
  static_assert(Axis < 2, "the axis is 0 or 1");
  u32 mask = 0;
  for (u32 i = 0; i < (Axis == 0 ? X : Y); ++i) mask |= 1U << (Axis == 0 ? i : i * X);
  return static_cast<u16>(mask);
}

// This CTA's place in a cluster seen as an X by Y grid, where rank = x + X * y.
template <u32 X, u32 Y>
struct ClusterGrid {
  static constexpr u32 kX = X;
  static constexpr u32 kY = Y;
  static constexpr u32 kSize = X * Y;
  // The CTAs that share this one's x or its y, itself included.
  static constexpr u32 kPeers = X + Y - 1;

  static GPUMEM_DEVICE u32 x() { return X == 1 ? 0 : block_rank_in_cluster() % X; }
  static GPUMEM_DEVICE u32 y() { return Y == 1 ? 0 : block_rank_in_cluster() / X; }
  static GPUMEM_DEVICE u16 same_x_mask() { return cluster_mask_base<X, Y, 1>() << x(); }
  static GPUMEM_DEVICE u16 same_y_mask() { return cluster_mask_base<X, Y, 0>() << (y() * X); }
  static GPUMEM_DEVICE u16 peer_mask() { return same_x_mask() | same_y_mask(); }
};

}  // namespace gpumem
