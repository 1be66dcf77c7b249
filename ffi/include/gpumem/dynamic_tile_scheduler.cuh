// Deals tiles by cluster launch control (sm_100a): the grid has a cluster for every block, and each
// running cluster takes over those that have not started. It adapts to SMs that are busy elsewhere.
//
// One warp of the cluster asks for the next block, and every role reads the answer:
//   full   in every CTA. 1 arrival, from the asking warp, plus the answer's bytes.
//   empty  in rank 0. 1 arrival from each reading warp of the cluster.
//
// There is one slot, and the leading roles read it after their current tile, so a cluster cannot
// claim far ahead. A failed request ends every role. Nobody releases that answer, so no arrival can
// reach a CTA that has exited.
#pragma once

#include "gpumem/cluster.cuh"
#include "gpumem/cluster_launch_control.cuh"
#include "gpumem/common.cuh"
#include "gpumem/fence.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/warp.cuh"

namespace gpumem {

// `Order` is a BandedTileOrder or the like. `Readers` counts the warps of the whole cluster that
// call for_each_tile. The grid is one-dimensional.
template <class Order, u32 Readers>
class DynamicTileScheduler {
  using Cluster = typename Order::Grid;

 public:
  // Lives in shared memory.
  struct Mailbox {
    // One thread of each CTA calls this. A cluster barrier must follow before any other use.
    GPUMEM_DEVICE void init() {
      full.init(1);
      empty.init(Readers + 1);  // The asking warp reads too.
      fence_mbarrier_init();
    }

    CancelResponse answer;
    Mbarrier full;
    Mbarrier empty;
  };

  // A role that trails the others, such as an epilogue, `reads_ahead` so as not to hold them up.
  GPUMEM_DEVICE DynamicTileScheduler(const Order& order, Mailbox& mailbox, bool reads_ahead)
      : order_(order), mailbox_(mailbox), reads_ahead_(reads_ahead) {}

  // Whole warps call it.
  template <class Visit>
  GPUMEM_DEVICE void for_each_tile(Visit visit) const {
    u32 first_cta = blockIdx.x;
    for (u32 parity = 0;; parity ^= 1) {
      const u32 block = first_cta / Cluster::kSize;
      const bool granted_ahead = reads_ahead_ && read_answer(parity, first_cta);
      visit(order_.tile_in(block));
      if (!(reads_ahead_ ? granted_ahead : read_answer(parity, first_cta))) return;
    }
  }

  // One whole warp of rank 0 calls it, and does nothing else meanwhile.
  GPUMEM_DEVICE void ask_until_refused() const {
    u32 first_cta = 0;
    for (u32 parity = 0;; parity ^= 1) {
      // The opposite parity is the previous answer's release, and passes at once the first time.
      mailbox_.empty.wait(parity ^ 1);
      if (lane_index() < Cluster::kSize) {
        mailbox_.full.arrive_and_expect_bytes_in_cta(sizeof(CancelResponse), lane_index());
      }
      __syncwarp();
      if (elect_one_sync()) {
        clusterlaunchcontrol_try_cancel<(Cluster::kSize > 1), detail::TargetOf<Readers>>(
            mailbox_.answer, mailbox_.full);
      }
      if (!read_answer(parity, first_cta)) return;
    }
  }

 private:
  GPUMEM_DEVICE bool read_answer(u32 parity, u32& first_cta) const {
    using Target = detail::TargetOf<Readers>;
    mailbox_.full.wait(parity);
    const CancelResponse answer = mailbox_.answer;
    if (!clusterlaunchcontrol_query_cancel_is_canceled<Target>(answer)) return false;
    first_cta = clusterlaunchcontrol_query_cancel_get_first_ctaid<0, Target>(answer);
    // The next answer is an asynchronous write, which must not overtake any lane's read.
    fence_async_view_proxy();
    __syncwarp();
    if (elect_one_sync()) mailbox_.empty.arrive_in_cta(0);
    return true;
  }

  Order order_;
  Mailbox& mailbox_;
  bool reads_ahead_;
};

}  // namespace gpumem
