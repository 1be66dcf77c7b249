// A ring of shared-memory stages between a producer warp and consumer warps, across a cluster.
//
// Each stage has two barriers in every CTA:
//   full   1 arrival, from the CTA's own producer, plus the stage's bytes, whoever sends them.
//   empty  1 arrival from each consumer warp of each peer. A producer multicasts into its peers,
//          so a stage is free only when all of them have read it.
//
// In a cluster of CTA pairs, both CTAs of a pair produce, but only the leader consumes. Its full
// barrier counts the bytes of both, and its releases go to both CTAs of each peer.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/fence.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/ring_cursor.cuh"
#include "gpumem/warp.cuh"

namespace gpumem {

// Lives in shared memory. `Cluster` is a ClusterGrid. A full barrier waits for `CopyingThreads`
// more arrivals, from threads that fill part of the stage by cp.async.
template <u32 Stages, u32 ConsumerWarps, class Cluster, u32 CopyingThreads = 0>
class Pipeline {
  using Cursor = RingCursor<Stages>;

 public:
  static constexpr u32 kEmptyArrivals = ConsumerWarps * Cluster::kPeers;

  // One thread of each CTA calls this. A cluster barrier must follow before any other use.
  GPUMEM_DEVICE void init() {
    for (u32 stage = 0; stage < Stages; ++stage) {
      full_[stage].init(1 + CopyingThreads);
      empty_[stage].init(kEmptyArrivals);
    }
    fence_mbarrier_init();
  }

  class Producer {
   public:
    using Grid = Cluster;
    static constexpr u32 kStages = Stages;

    GPUMEM_DEVICE explicit Producer(Pipeline& pipeline) : pipeline_(pipeline) {}

    // Blocks until the next stage is free in every peer. A leader then arrives once on `full`.
    GPUMEM_DEVICE u32 acquire(SourceLocation caller = SourceLocation::here()) {
      const u32 stage = next_.stage;
      // The opposite parity is the previous lap's release, and passes at once on the first lap.
      pipeline_.empty_[stage].wait(next_.parity ^ 1, caller);
      next_.advance();
      return stage;
    }

    GPUMEM_DEVICE Mbarrier& full(u32 stage) { return pipeline_.full_[stage]; }

    // Call before exit: it keeps this CTA alive until every release has reached it.
    GPUMEM_DEVICE void drain(SourceLocation caller = SourceLocation::here()) {
      for (u32 i = 0; i < Stages; ++i) acquire(caller);
    }

   private:
    Pipeline& pipeline_;
    Cursor next_;
  };

  // Whole warps call these. A warp may hold several stages, and releases them oldest first.
  class Consumer {
   public:
    using Grid = Cluster;
    static constexpr u32 kStages = Stages;
    static constexpr u32 kWarps = ConsumerWarps;

    GPUMEM_DEVICE explicit Consumer(Pipeline& pipeline)
        : Consumer(pipeline, Cluster::peer_mask()) {}

    // For loaders that were given their masks. `peers` is the union of A's and B's. In a cluster of
    // pairs, it has both CTAs of each of those pairs.
    GPUMEM_DEVICE Consumer(Pipeline& pipeline, u16 peers)
        : pipeline_(pipeline), peers_(peers), signals_((u32{peers} >> lane_index() & 1) != 0) {}

    // The CTAs that load for this one, as a multicast mask.
    GPUMEM_DEVICE u16 peer_mask() const { return peers_; }

    GPUMEM_DEVICE u32 acquire(SourceLocation caller = SourceLocation::here()) {
      const u32 stage = next_.stage;
      pipeline_.full_[stage].wait(next_.parity, caller);
      next_.advance();
      return stage;
    }

    // Every lane's reads of the stage must be complete.
    GPUMEM_DEVICE void release() {
      Mbarrier& empty = pipeline_.empty_[oldest_.stage];
      if (signals_) {
        if constexpr (Cluster::kSize > 1) {
          empty.arrive_in_cta(lane_index());
        } else {
          empty.arrive();
        }
      }
      oldest_.advance();
    }

    // Passes over stages that other warps consume, while holding none. Those warps must have
    // acquired them all before this one's next acquire(): a parity tells only odd laps from even.
    GPUMEM_DEVICE void skip(u32 stages) {
      next_.advance(stages);
      oldest_ = next_;
    }

    // Instead of release(), for a stage that is read asynchronously. Whatever reads it must then
    // arrive on the returned barrier, in each CTA of peer_mask().
    GPUMEM_DEVICE Mbarrier& hand_over() {
      Mbarrier& empty = pipeline_.empty_[oldest_.stage];
      oldest_.advance();
      return empty;
    }

   private:
    Pipeline& pipeline_;
    u16 peers_;
    bool signals_;  // Lane r signals the CTA of rank r, if that is a peer.
    Cursor next_;
    Cursor oldest_;
  };

 private:
  Mbarrier full_[Stages];
  Mbarrier empty_[Stages];
};

}  // namespace gpumem
