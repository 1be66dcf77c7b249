// Reduces rows into a table with bulk reductions, which L2 applies atomically and in any order.
//
// A CTA is one warp, with a piece of one row for each lane. Rows of the warp that have the same
// index are combined first: reductions of one address queue, so a frequent index would be slow.
#pragma once

#include "addressing.cuh"
#include "gpumem/bulk_copy.cuh"
#include "gpumem/bulk_group.cuh"
#include "gpumem/common.cuh"
#include "gpumem/fence.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/options.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/vector.cuh"
#include "movement/reduction.cuh"
#include "movement/row_pairing.cuh"

namespace gpumem::kernels {

// `T` is the C++ type of `Type`. Rows are a multiple of 16 bytes.
template <ReduceOp Op, Dtype Type, class T, class Index, u32 SharedBytes>
class BulkScatter {
  using Unit = Vector<T, 16 / sizeof(T)>;
  static constexpr u32 kPieceBytes = kWarpSize * sizeof(Unit);
  static constexpr u32 kAllLanes = ~0U;

  struct Shared {
    Unit pieces[kWarpSize][kWarpSize];
    Mbarrier landed;
  };
  static_assert(sizeof(Shared) <= SharedBytes, "the host would launch with too little memory");

 public:
  static constexpr u32 kThreads = kWarpSize;

  struct Shape {
    u64 rows;
    u64 row_bytes;
    Divisor pieces_per_row;
    RowPairing pairing;
  };

  static GPUMEM_DEVICE void run(const u8* rows, const Index* indices, u8* table,
                                const Shape& shape) {
    Shared& shared = *external_memory<Shared>();
    const u32 lane = threadIdx.x;
    const auto [group, piece] = shape.pieces_per_row.divide(blockIdx.x);
    const u64 start = piece * kPieceBytes;
    const u32 bytes = min(shape.row_bytes - start, u64{kPieceBytes});
    const u64 row = group * kWarpSize + lane;
    const u64 target = row < shape.rows ? shape.pairing.table_row(row, indices) : kNowhere;
    const bool kept = target != kNowhere;

    const u32 kept_count = __popc(lanes_where(kept));
    if (lane == 0) {
      shared.landed.init(1);
      fence_async_view_proxy();
      shared.landed.arrive_and_expect_bytes(kept_count * bytes);
    }
    __syncwarp();
    if (kept) {
      cp_async_bulk_shared_cluster_global(shared.pieces[lane], rows + row * shape.row_bytes + start,
                                          bytes, shared.landed);
    }
    const u32 leader = first_of(__match_any_sync(kAllLanes, target));
    const u32 followers = lanes_where(kept && leader != lane);
    shared.landed.wait(0);

    if (followers != 0) {
      // Here a lane owns a column, not a row.
      for (u32 left = followers; left != 0; left &= left - 1) {
        const i32 follower = first_of(left);
        Unit& sums = shared.pieces[__shfl_sync(kAllLanes, leader, follower)][lane];
        if (lane * sizeof(Unit) < bytes) fold_into<Op>(sums, Unit(shared.pieces[follower][lane]));
      }
      fence_async_view_proxy();
      __syncwarp();
    }
    if (kept && leader == lane) {
      cp_async_bulk_reduce_global_shared_cta<Op, Type>(table + target * shape.row_bytes + start,
                                                       shared.pieces[lane], bytes);
      cp_async_bulk_commit_group();
      cp_async_bulk_wait_group_read<0>();
    }
  }

 private:
  static GPUMEM_DEVICE u32 lanes_where(bool holds) { return __ballot_sync(kAllLanes, i32{holds}); }
  static GPUMEM_DEVICE i32 first_of(u32 lanes) { return __ffs(static_cast<i32>(lanes)) - 1; }
};

}  // namespace gpumem::kernels
