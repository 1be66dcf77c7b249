// Deals the tiles of a ragged product to a persistent grid. A cluster's tiles are all of one group.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/tile_scheduler.cuh"
#include "gpumem/work_tile.cuh"
#include "group_cursor.cuh"

namespace gpumem::kernels {

// A tile's first batch coordinate is its group. The second is the row of the result at which its
// stores must stop, and lives there so that it stays with a tile whose stores are deferred.
GPUMEM_DEVICE u32 end_row_of(const WorkTile& tile) { return tile.batch[1]; }

// Elements of K. A tile with none is all zeros.
struct Depth {
  u32 begin;
  u32 end;
};

// Each group of A's rows meets its own B. `visit(tile, depth)` is called by whole warps.
template <u32 TileM, u32 TileN, class Cluster, class Visit>
GPUMEM_DEVICE void for_each_tile_of_ragged_rows(const RaggedGroups& groups, GemmShape shape,
                                                u32 band, Visit visit) {
  GroupCursor<TileM * Cluster::kX> cursor(groups, ceil_div(shape.n, TileN * Cluster::kY));
  for (u32 next = blockIdx.x / Cluster::kSize;; next += gridDim.x / Cluster::kSize) {
    u32 block = next;
    Group group{};
    if (!cursor.find(block, group)) return;
    shape.m = group.end - group.begin;
    WorkTile tile = BandedTileOrder<TileM, TileN, 0, Cluster>(shape, band).tile_in(block);
    tile.m += group.begin;
    tile.batch[0] = group.index;
    tile.batch[1] = group.end;
    visit(tile, Depth{.begin = 0, .end = group.index < groups.count ? shape.k : 0});
  }
}

// Each group of K gives its own result.
template <u32 TileM, u32 TileN, class Cluster, class Visit>
GPUMEM_DEVICE void for_each_tile_of_ragged_depth(const RaggedGroups& groups, const GemmShape& shape,
                                                 u32 band, Visit visit) {
  GroupCursor<1> cursor(groups, 0);
  const BandedTileOrder<TileM, TileN, 1, Cluster> order(shape, band);
  StaticTileScheduler(order).for_each_tile([&](WorkTile tile) {
    const Group group = cursor.group(tile.batch[0]);
    tile.batch[1] = shape.m;
    visit(tile, Depth{.begin = group.begin, .end = group.end});
  });
}

}  // namespace gpumem::kernels
