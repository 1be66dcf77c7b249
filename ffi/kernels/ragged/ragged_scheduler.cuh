// Deals the tiles of a ragged product to the grid. A cluster's tiles are all of one group.
#pragma once

#include "gemm/group_cursor.cuh"
#include "gpumem/common.cuh"
#include "gpumem/tile_scheduler.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

// Whichever of M and K is ragged counts the rows of all the groups.
struct RaggedShape : GemmShape {
  RaggedGroups groups;
};

// A tile that sums the elements of K from `k_begin` up to `k_end`. That range is never empty.
//
// The first batch coordinate is its group. The second is the row of the result at which its stores
// must stop, and lives there so that it stays with a tile whose stores are deferred.
struct RaggedTile : WorkTile {
  u32 k_begin;
  u32 k_end;
};

GPUMEM_DEVICE u32 end_row_of(const WorkTile& tile) { return tile.batch[1]; }

// A tile with nothing to sum takes one block from beyond the end of K, which loads as zeros. So no
// role has a special case, and every element of the result is written.
template <u32 BlockK>
GPUMEM_DEVICE RaggedTile summing(const WorkTile& tile, u32 begin, u32 end, u32 k) {
  const u32 beyond = round_up(k, BlockK);
  return begin < end ? RaggedTile{tile, begin, end} : RaggedTile{tile, beyond, beyond + BlockK};
}

// With `RaggedDepth`, each group of K gives a result of its own. Without, each group of A's rows
// is multiplied by its own B, in tiles that start where the group does.
//
// A group's last tile is multiplied whole, however few rows it has. If it were quicker, the CTAs
// would drift apart and no longer find each other's loads in the cache, which costs more.
template <bool RaggedDepth, u32 TileM, u32 TileN, u32 BlockK, class Cluster>
class RaggedTileScheduler {
 public:
  GPUMEM_DEVICE RaggedTileScheduler(const RaggedShape& shape, u32 band)
      : shape_(shape), band_(band) {}

  // For a persistent grid. Whole warps call it.
  GPUMEM_DEVICE void for_each_tile(auto visit) const
    requires(!RaggedDepth)
  {
    RowCursor cursor(shape_.groups, columns());
    for (u32 next = blockIdx.x / Cluster::kSize;; next += gridDim.x / Cluster::kSize) {
      u32 block = next;
      Group group{};
      if (!cursor.find(block, group)) return;
      visit(with_rows_of(group, block));
    }
  }

  GPUMEM_DEVICE void for_each_tile(auto visit) const
    requires RaggedDepth
  {
    GroupCursor<1> cursor(shape_.groups, 0);
    const DepthOrder order(shape_, band_);
    StaticTileScheduler(order).for_each_tile([&](const WorkTile& tile) {
      const Group group = cursor.group(tile.batch[0]);
      visit(summing<BlockK>(tile, group.begin, group.end, shape_.k));
    });
  }

  // For a grid with a cluster for each block that there could be. It fails in those that are
  // spare. Whole warps call it.
  GPUMEM_DEVICE bool find_own_tile(RaggedTile& found) const {
    u32 block = blockIdx.x / Cluster::kSize;
    Group group{};
    if constexpr (RaggedDepth) {
      const DepthOrder order(shape_, band_);
      if (block >= order.blocks()) return false;
      const WorkTile tile = order.tile_in(block);
      group = GroupCursor<1>(shape_.groups, 0).group(tile.batch[0]);
      found = summing<BlockK>(tile, group.begin, group.end, shape_.k);
    } else {
      if (!RowCursor(shape_.groups, columns()).find(block, group)) return false;
      found = with_rows_of(group, block);
    }
    return true;
  }

 private:
  using RowCursor = GroupCursor<TileM * Cluster::kX>;
  using DepthOrder = BandedTileOrder<TileM, TileN, 1, Cluster>;

  GPUMEM_DEVICE u32 columns() const { return ceil_div(shape_.n, TileN * Cluster::kY); }

  // This CTA's tile of one of the group's own blocks.
  GPUMEM_DEVICE RaggedTile with_rows_of(const Group& group, u32 block) const {
    const GemmShape own{.m = group.end - group.begin, .n = shape_.n, .k = shape_.k, .batch = {}};
    WorkTile tile = BandedTileOrder<TileM, TileN, 0, Cluster>(own, band_).tile_in(block);
    tile.m += group.begin;
    tile.batch[0] = group.index;
    tile.batch[1] = group.end;
    return summing<BlockK>(tile, 0, group.index < shape_.groups.count ? shape_.k : 0, shape_.k);
  }

  RaggedShape shape_;
  u32 band_;
};

}  // namespace gpumem::kernels
