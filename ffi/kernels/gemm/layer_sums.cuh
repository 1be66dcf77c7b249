// How a split kernel ends: its cluster's layers add up their sums, first to last, and store them.
#pragma once

#include "gemm/fused_arrays.cuh"
#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/partial_tile.cuh"
#include "gpumem/tile_scheduler.cuh"
#include "gpumem/vector.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

// Every thread of the cluster calls the three functions, in their order here.
//
// With `Config::kTransposed`, the host has swapped the operands, and this turns the tile back.
template <class Config>
class LayerSums {
  using Layer = Config::Cluster;  // It is a ClusterLayer.
  static constexpr bool kTransposed = Config::kTransposed;
  static constexpr u32 kProducts = Config::kProducts;
  static constexpr u32 kElementBytes = size_of(Config::kResultType);

 public:
  static constexpr u32 kStoreWidth = gcd(Config::kResultAlignment / kElementBytes, 4);
  using Destination = DestinationOf<Config, StridedMatrices>;
  using Partial = PartialTile<kTransposed ? Config::kTileN : Config::kTileM,
                              kTransposed ? Config::kTileM : Config::kTileN, kTransposed>;

  // Call it after this thread's writes to its CTA's `Partial`.
  static GPUMEM_DEVICE void wait_for_layers() {
    __syncwarp();
    cluster_sync_shared();
  }

  // The result starts `offset` bytes into `c`.
  static GPUMEM_DEVICE void store(const Partial& partial, u32 layers, const Destination& c,
                                  u64 offset, const WorkTile& tile, const GemmShape& shape) {
    if (tile.m >= shape.m || tile.n >= shape.n) return;
    const u32 top = kTransposed ? tile.n : tile.m;
    const u32 left = kTransposed ? tile.m : tile.n;
    partial.template for_each_sum_of_parts<Layer, Config::kThreads, kStoreWidth, kProducts>(
        layers, (kTransposed ? shape.n : shape.m) - top, (kTransposed ? shape.m : shape.n) - left,
        [&](u32 row, u32 column, const Vector<float, kStoreWidth>(&sums)[kProducts]) {
          if constexpr (Config::kFused) {
            finish_elements(c, sums, tile, top + row, left + column);
          } else {
            const u64 byte = offset + u64{left + column} * kElementBytes;
            store_rounded<Config::kResultType>(c.at(tile, top + row, byte), sums[0].elements);
          }
        });
  }

  // No CTA may exit while another reads its sums. A plain store depends on those reads, so a
  // relaxed barrier, which does not wait for the stores, will do. An epilogue may ignore a sum.
  static GPUMEM_DEVICE void wait_for_readers() {
    __syncwarp();
    if constexpr (Config::kFused) {
      cluster_sync();
    } else {
      cluster_sync_relaxed();
    }
  }
};

}  // namespace gpumem::kernels
