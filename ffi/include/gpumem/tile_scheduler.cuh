// Deals the tiles of a dense product to a persistent grid, in an order that reuses the L2 cache.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem {

// Every extent is at least 1 and below 2^31, and so is the number of tiles.
struct GemmShape {
  u32 m;
  u32 n;
  u32 k;
  u32 batch[kMaxBatchRank];  // Fastest first; 1 where unused.
};

// A range of blocks of K.
struct KRange {
  // Part `part` of `parts` near-equal ones, in whole groups. None is empty if there are at least as
  // many groups as parts.
  template <u32 GroupSize = 1>
  static GPUMEM_DEVICE KRange part_of(u32 k_blocks, u32 part, u32 parts) {
    const u32 groups = ceil_div(k_blocks, GroupSize);
    const u32 each = groups / parts;
    const u32 longer = groups % parts;
    return {.first = (part * each + min(part, longer)) * GroupSize,
            .count = (each + (part < longer ? 1 : 0)) * GroupSize};
  }

  u32 first;
  u32 count;
};

// The unit of work is a block: one tile for each CTA of a cluster, x along M and y along N. So
// the CTAs of a cluster always make the same number of trips, and one whose tile lies past the
// edge still loads its share for the others.
//
// Blocks are numbered down the columns of a band of `band` block rows, so that the clusters that
// run together cover a near-square and share few operand panels. Odd bands run backwards, starting
// on the panels of B that the previous band left in the cache.
template <u32 TileM, u32 TileN, u32 BatchRank, class Cluster>
class BandedTileOrder {
 public:
  using Grid = Cluster;

  GPUMEM_DEVICE BandedTileOrder(const GemmShape& shape, u32 band)
      : shape_(shape),
        rows_(ceil_div(shape.m, TileM * Cluster::kX)),
        columns_(ceil_div(shape.n, TileN * Cluster::kY)),
        band_(min(band, rows_)) {}

  GPUMEM_DEVICE u32 blocks() const {
    u32 blocks = rows_ * columns_;
#pragma unroll
    for (u32 axis = 0; axis != BatchRank; ++axis) blocks *= shape_.batch[axis];
    return blocks;
  }

  // This CTA's tile of a block.
  GPUMEM_DEVICE WorkTile tile_in(u32 block) const {
    WorkTile tile{};
    if constexpr (BatchRank > 0) {
      u32 matrix = block / (rows_ * columns_);
      block %= rows_ * columns_;
#pragma unroll
      for (u32 axis = 0; axis + 1 != BatchRank; ++axis) {
        tile.batch[axis] = matrix % shape_.batch[axis];
        matrix /= shape_.batch[axis];
      }
      tile.batch[BatchRank - 1] = matrix;
    }
    // A division takes 0.1 µs, which shows in a small product, so the first band avoids it.
    const u32 band = block < band_ * columns_ ? 0 : block / (band_ * columns_);
    const u32 in_band = block - band * band_ * columns_;
    const u32 height = min(band_, rows_ - band * band_);
    const u32 row = band * band_ + in_band % height;
    const u32 column = band % 2 == 0 ? in_band / height : columns_ - 1 - in_band / height;
    tile.m = (row * Cluster::kX + Cluster::x()) * TileM;
    tile.n = (column * Cluster::kY + Cluster::y()) * TileN;
    return tile;
  }

 private:
  GemmShape shape_;
  u32 rows_;
  u32 columns_;
  u32 band_;
};

// Deals the blocks of an `Order` round a persistent, one-dimensional grid. Every role builds its
// own scheduler and sees the same tiles.
template <class Order>
class StaticTileScheduler {
  using Cluster = typename Order::Grid;

 public:
  GPUMEM_DEVICE explicit StaticTileScheduler(const Order& order) : order_(order) {}

  template <class Visit>
  GPUMEM_DEVICE void for_each_tile(Visit visit) const {
    const u32 blocks = order_.blocks();
    // Only as many clusters work as the number of waves calls for. Full waves keep in step, and so
    // find each other's panels in the cache.
    u32 clusters = gridDim.x / Cluster::kSize;
    if (blocks > clusters) clusters = ceil_div(blocks, ceil_div(blocks, clusters));
    const u32 cluster = blockIdx.x / Cluster::kSize;
    if (cluster >= clusters) return;
    for (u32 block = cluster; block < blocks; block += clusters) visit(order_.tile_in(block));
  }

 private:
  Order order_;
};

}  // namespace gpumem
