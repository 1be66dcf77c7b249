// Deals the tiles of a weight gradient so that groups of very different sizes still give each
// cluster about the same work. A tile takes as long as its group is large.
#pragma once

#include "gemm/group_cursor.cuh"
#include "gpumem/common.cuh"
#include "gpumem/tile_scheduler.cuh"
#include "gpumem/work_tile.cuh"
#include "ragged/ragged_scheduler.cuh"

namespace gpumem::kernels {

struct BalancedShape : GemmShape {
  const Group* groups;  // As `SortGroups` lists them.
};

// The largest groups come first. Every other turn is dealt backwards, so that the cluster which had
// the longest tile gets the shortest.
template <u32 TileM, u32 TileN, u32 BlockK, class Cluster>
class BalancedDepthScheduler {
 public:
  GPUMEM_DEVICE BalancedDepthScheduler(const BalancedShape& shape, u32 band)
      : shape_(shape), band_(band) {}

  GPUMEM_DEVICE void for_each_tile(auto visit) const {
    const BandedTileOrder<TileM, TileN, 1, Cluster> order(shape_, band_);
    const u32 blocks = order.blocks();
    // The waves are full, as in `StaticTileScheduler`.
    const u32 clusters = ceil_div(blocks, ceil_div(blocks, gridDim.x / Cluster::kSize));
    u32 place = blockIdx.x / Cluster::kSize;
    if (place >= clusters) return;
    for (u32 first = 0; first + place < blocks; first += clusters, place = clusters - 1 - place) {
      WorkTile tile = order.tile_in(first + place);
      const Group group = shape_.groups[tile.batch[0]];
      tile.batch[0] = group.index;
      visit(summing<BlockK>(tile, group.begin, group.end, shape_.k));
    }
  }

 private:
  BalancedShape shape_;
  u32 band_;
};

}  // namespace gpumem::kernels
