// A ring of accumulators in tensor memory, between the MMA warp and the epilogue's four warps.
//
// Each accumulator has two barriers:
//   full   in every CTA. 1 arrival, from the tensor cores.
//   empty  in a group's leader. 1 arrival from each epilogue warp of the group.
//
// Before tensor memory is freed or a CTA exits, all the roles meet at a cluster barrier.
#pragma once

#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/fence.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/ring_cursor.cuh"
#include "gpumem/tcgen05.cuh"
#include "gpumem/tmem.cuh"
#include "gpumem/warp.cuh"

namespace gpumem {

// Lives in shared memory. Each accumulator is `N` columns wide. `Cluster` is a ClusterGrid.
template <u32 Stages, u32 N, class Cluster>
class TmemPipeline {
  static_assert(Stages * N <= kTmemColumns, "the accumulators do not fit in tensor memory");

 public:
  static constexpr u32 kEmptyArrivals = kWarpsPerWarpgroup * Cluster::kCtaGroup;

  // One thread of each CTA calls this. A cluster barrier must follow before any other use.
  GPUMEM_DEVICE void init() {
    for (u32 stage = 0; stage < Stages; ++stage) {
      full_[stage].init(1);
      empty_[stage].init(kEmptyArrivals);
    }
    fence_mbarrier_init();
  }

  // For the MMA warp of a group's leader. The whole warp calls these.
  class Producer {
   public:
    GPUMEM_DEVICE Producer(TmemPipeline& pipeline, TmemAddress base)
        : pipeline_(pipeline), base_(base) {}

    GPUMEM_DEVICE TmemAddress acquire(SourceLocation caller = SourceLocation::here()) {
      // The opposite parity is the previous lap's release, and passes at once on the first lap.
      pipeline_.empty_[next_.stage].wait(next_.parity ^ 1, caller);
      tcgen05_fence_after_thread_sync<detail::TargetOf<N>>();
      return base_ + next_.stage * N;
    }

    // Hands the accumulator over once the MMAs that the elected lane has issued finish.
    GPUMEM_DEVICE void commit() {
      if (elect_one_sync()) {
        Mbarrier& full = pipeline_.full_[next_.stage];
        if constexpr (Cluster::kCtaGroup == 2) {
          tcgen05_commit_multicast<2>(full, 0b11U << block_rank_in_cluster());
        } else {
          tcgen05_commit<Cluster::kCtaGroup>(full);
        }
      }
      next_.advance();
    }

   private:
    TmemPipeline& pipeline_;
    TmemAddress base_;
    RingCursor<Stages> next_;
  };

  // For each warp of one warpgroup. The whole warp calls these.
  class Consumer {
   public:
    static constexpr u32 kColumns = N;

    GPUMEM_DEVICE Consumer(TmemPipeline& pipeline, TmemAddress base)
        : pipeline_(pipeline), own_lanes_{base.addr + (first_row() << 16)} {}

    // A warp reaches only the 32 rows from here.
    static GPUMEM_DEVICE u32 first_row() { return warp_index() % kWarpsPerWarpgroup * kWarpSize; }

    // Returns this warp's rows of the next accumulator.
    GPUMEM_DEVICE TmemAddress acquire(SourceLocation caller = SourceLocation::here()) {
      pipeline_.full_[next_.stage].wait(next_.parity, caller);
      tcgen05_fence_after_thread_sync<detail::TargetOf<N>>();
      return own_lanes_ + next_.stage * N;
    }

    // Call it after TmemAddress::wait_load.
    GPUMEM_DEVICE void release() {
      tcgen05_fence_before_thread_sync<detail::TargetOf<N>>();
      __syncwarp();
      if (elect_one_sync()) {
        Mbarrier& empty = pipeline_.empty_[next_.stage];
        if constexpr (Cluster::kCtaGroup == 2) {
          empty.arrive_in_cta(block_rank_in_cluster() & ~1U);
        } else {
          empty.arrive();
        }
      }
      next_.advance();
    }

   private:
    TmemPipeline& pipeline_;
    TmemAddress own_lanes_;
    RingCursor<Stages> next_;
  };

 private:
  Mbarrier full_[Stages];
  Mbarrier empty_[Stages];
};

}  // namespace gpumem
