// Thread-block clusters: ranks, barriers, election and multicast masks.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/detail/require.cuh"

namespace gpumem {

template <class Target = detail::Target>
GPUMEM_DEVICE u32 block_rank_in_cluster() {
  detail::require_sm90<Target>();
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Whole warps arrive and wait, and every live thread of the cluster counts.
template <class Target = detail::Target>
GPUMEM_DEVICE void cluster_arrive() {
  detail::require_sm90<Target>();
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
}

// Arrives without releasing this thread's earlier writes.
template <class Target = detail::Target>
GPUMEM_DEVICE void cluster_arrive_relaxed() {
  detail::require_sm90<Target>();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

template <class Target = detail::Target>
GPUMEM_DEVICE void cluster_wait() {
  detail::require_sm90<Target>();
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

template <class Target = detail::Target>
GPUMEM_DEVICE void cluster_sync() {
  cluster_arrive<Target>();
  cluster_wait<Target>();
}

template <class Target = detail::Target>
GPUMEM_DEVICE void cluster_sync_relaxed() {
  cluster_arrive_relaxed<Target>();
  cluster_wait<Target>();
}

// Publishes only this CTA's shared memory, which avoids cluster_sync's GPU-wide memory barrier.
template <class Target = detail::Target>
GPUMEM_DEVICE void cluster_sync_shared() {
  detail::require_sm90<Target>();
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_sync_relaxed<Target>();  // The wait acquires.
}

// These two are not barriers. They are the halves of a fence between ordinary and asynchronous
// accesses to the cluster's shared memory, and go before and after a relaxed barrier.
template <class Target = detail::Target>
GPUMEM_DEVICE void cluster_sync_release() {
  detail::require_sm90<Target>();
  asm volatile("fence.proxy.async::generic.release.sync_restrict::shared::cta.cluster;" ::
                   : "memory");
}

template <class Target = detail::Target>
GPUMEM_DEVICE void cluster_sync_acquire() {
  detail::require_sm90<Target>();
  asm volatile("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;" ::
                   : "memory");
}

// True in one lane of `mask`, the same one on every call. All those lanes call it.
template <class Target = detail::Target>
GPUMEM_DEVICE bool elect_one_sync_with_mask(u32 mask) {
  detail::require_sm90<Target>();
  u32 elected;
  asm volatile(
      "{\n"
      ".reg .pred elected;\n"
      "elect.sync _|elected, %1;\n"
      "selp.u32 %0, 1, 0, elected;\n"
      "}"
      : "=r"(elected)
      : "r"(mask));
  return elected != 0;
}

template <class Target = detail::Target>
GPUMEM_DEVICE bool elect_one_sync() {
  return elect_one_sync_with_mask<Target>(~0U);
}

// The ranks along `Axis` through CTA (0, 0, 0) of an X by Y by Z cluster, as a multicast mask.
// Shifted left by the rank of another line's first CTA, it gives that line.
template <u32 X, u32 Y, u32 Z, u32 Axis>
GPUMEM_CONSTEXPR u16 cluster_mask_base() {
  static_assert(X >= 1 && Y >= 1 && Z >= 1 && X * Y * Z <= 16, "a cluster holds 1 to 16 CTAs");
  static_assert(Axis < 3, "the axis is 0, 1 or 2");
  constexpr u32 kExtents[] = {X, Y, Z};
  constexpr u32 kStrides[] = {1, X, X * Y};
  u32 mask = 0;
  for (u32 i = 0; i < kExtents[Axis]; ++i) mask |= 1U << (i * kStrides[Axis]);
  return static_cast<u16>(mask);
}

// The same for an X by Y cluster.
template <u32 X, u32 Y, u32 Axis>
GPUMEM_CONSTEXPR u16 cluster_mask_base() {
  static_assert(Axis < 2, "the axis is 0 or 1");
  constexpr u16 kMask = cluster_mask_base<X, Y, 1, Axis>();
  return kMask;
}

// The CTA is member `v` of the group at (`u`, `y`).
struct PeerCtaCoord {
  u32 v;
  u32 u;
  u32 y;
};

// A cluster seen as an X by Y grid, where rank = x + X * y. With `CtaGroup` 2 (sm_100a), neighbours
// along x form pairs that multiply together, each led by its even CTA. Otherwise a group is a CTA.
//
// The overloads without arguments describe the calling CTA.
template <u32 X, u32 Y, u32 CtaGroup = 1>
struct ClusterGrid {
  static_assert(CtaGroup == 1 || CtaGroup == 2, "cta_group is 1 or 2");
  static_assert(X % CtaGroup == 0, "CTA pairs need an even number of CTAs along x");

  static constexpr u32 kX = X;
  static constexpr u32 kY = Y;
  static constexpr u32 kSize = X * Y;
  static constexpr u32 kCtaGroup = CtaGroup;
  static constexpr u32 kGroupsX = X / CtaGroup;
  // The groups that share this one's u or its y, itself included.
  static constexpr u32 kPeers = kGroupsX + Y - 1;

  static GPUMEM_CONSTEXPR PeerCtaCoord peer_cta_coord(u32 x, u32 y) {
    return {.v = x % CtaGroup, .u = x / CtaGroup, .y = y};
  }

  // The CTAs that need the same tile of A.
  static GPUMEM_CONSTEXPR u16 same_x_mask(u32 x) { return cluster_mask_base<X, Y, 1>() << x; }

  // The CTAs with the same y and the same v, which need the same tile of B.
  static GPUMEM_CONSTEXPR u16 same_y_mask(u32 x, u32 y) {
    return cluster_mask_base<CtaGroup, kGroupsX, 1>() << (x % CtaGroup + y * X);
  }

  // Every CTA of the peer groups: those that load for this group, and that it loads for.
  static GPUMEM_CONSTEXPR u16 peer_mask(u32 x, u32 y) {
    const u32 leader = x - x % CtaGroup;
    const u32 leaders = same_x_mask(leader) | same_y_mask(leader, y);
    return leaders | leaders << (CtaGroup - 1);
  }

  static GPUMEM_DEVICE u32 x() { return X == 1 ? 0 : rank() % X; }
  static GPUMEM_DEVICE u32 y() { return Y == 1 ? 0 : rank() / X; }
  static GPUMEM_DEVICE PeerCtaCoord peer_cta_coord() { return peer_cta_coord(x(), y()); }
  static GPUMEM_DEVICE u16 same_x_mask() { return same_x_mask(x()); }
  static GPUMEM_DEVICE u16 same_y_mask() { return same_y_mask(x(), y()); }
  static GPUMEM_DEVICE u16 peer_mask() { return peer_mask(x(), y()); }
  static GPUMEM_DEVICE bool leads_group() { return peer_cta_coord().v == 0; }

 private:
  // A grid of one CTA also serves cards that have no clusters.
  static GPUMEM_DEVICE u32 rank() {
    if constexpr (kSize > 1) return block_rank_in_cluster<detail::TargetOf<kSize>>();
    return 0;
  }
};

// Stands in for a ClusterGrid where a cluster is a stack of them, each with consecutive ranks.
// Loads are shared only within a layer. How many layers there are is up to the launch.
template <u32 X, u32 Y>
struct ClusterLayer : ClusterGrid<X, Y> {
  using Grid = ClusterGrid<X, Y>;

  static GPUMEM_DEVICE u32 index() { return block_rank_in_cluster() / Grid::kSize; }
  // The rank of the CTA at this one's place in `layer`.
  static GPUMEM_DEVICE u32 twin_in(u32 layer) {
    return layer * Grid::kSize + block_rank_in_cluster() % Grid::kSize;
  }

  static GPUMEM_DEVICE u32 y() { return Grid::y() % Y; }
  static GPUMEM_DEVICE PeerCtaCoord peer_cta_coord() {
    return Grid::peer_cta_coord(Grid::x(), y());
  }
  static GPUMEM_DEVICE u16 same_x_mask() { return in_layer(Grid::same_x_mask(Grid::x())); }
  static GPUMEM_DEVICE u16 same_y_mask() { return in_layer(Grid::same_y_mask(Grid::x(), y())); }
  static GPUMEM_DEVICE u16 peer_mask() { return in_layer(Grid::peer_mask(Grid::x(), y())); }

 private:
  static GPUMEM_DEVICE u16 in_layer(u32 mask) { return mask << (index() * Grid::kSize); }
};

}  // namespace gpumem
