// Parts of Hopper's persistent kernel, for tiles whose height is any multiple of 8.
//
// A model's widths are round numbers, but its count of tokens is not, so only the height can make
// the tiles fill their waves. wgmma's N has such fine steps and its M has not. The product is
// therefore transposed: M counts the result's columns, and N its rows.
//
// The height is an argument of the launch. One kernel has a main loop for each of the eight heights
// up to `Config::kTileN`.
#pragma once

#include "gemm/dense_operands.cuh"
#include "gemm/hopper_parts.cuh"
#include "gpumem/common.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/options.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/tile_scheduler.cuh"
#include "gpumem/wgmma.cuh"
#include "gpumem/wgmma_main_loop.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

inline constexpr u32 kHeightStep = 8;
inline constexpr u32 kHeightsInKernel = 8;

struct FineShape : GemmShape {
  u32 height;
};

struct FineTile : WorkTile {
  u32 height;
  u32 repeated;  // So many of its first rows are an earlier tile's to store.
};

template <class Config>
struct FineHeightOperands : DenseOperands<Config> {
  using Dense = DenseOperands<Config>;
  using Cluster = Config::Cluster;
  using SourceB = TensorMap;  // Its box has the rows of one CTA's slice.
  using Shape = FineShape;
  using Tile = FineTile;
  static_assert(Config::kOrderB == Major::K, "only a K-major tile can end at any row");

  class Order {
   public:
    using Grid = Cluster;

    GPUMEM_DEVICE Order(const Shape& shape, u32 band)
        : counted_(in_tiles(shape), band), rows_(shape.n), height_(shape.height) {}

    GPUMEM_DEVICE u32 blocks() const { return counted_.blocks(); }

    // TMA is slow to fill rows with zeros, so a tile that hangs over the edge moves back.
    GPUMEM_DEVICE Tile tile_in(u32 block) const {
      Tile tile{counted_.tile_in(block), height_, 0};
      tile.n *= height_;
      const u32 overhang = max(tile.n + height_, rows_) - rows_;
      tile.repeated = min(tile.n, overhang / kHeightStep * kHeightStep);
      tile.n -= tile.repeated;
      return tile;
    }

   private:
    static GPUMEM_DEVICE GemmShape in_tiles(Shape shape) {
      shape.n = ceil_div(shape.n, shape.height);
      return static_cast<const GemmShape&>(shape);
    }

    BandedTileOrder<Config::kTileM, 1, Config::kBatchRank, Cluster> counted_;
    u32 rows_;
    u32 height_;
  };

  template <class Consumer>
  struct Reader {
    GPUMEM_DEVICE u32 acquire() { return consumer.acquire(); }

    Consumer& consumer;
    u32 height;
  };

  static GPUMEM_DEVICE void prefetch_maps(const Dense::SourceA& a, const TensorMap& b) {
    Dense::A::prefetch(a);
    prefetch_tensor_map(b);
  }

  static GPUMEM_DEVICE StaticTileScheduler<Order> scheduler(const Shape& shape, u32 band) {
    return StaticTileScheduler(Order(shape, band));
  }

  template <class Consumer>
  static GPUMEM_DEVICE Reader<Consumer> reader(Consumer& consumer, Dense::Buffers& /*buffers*/,
                                               const Tile& tile) {
    return {consumer, tile.height};
  }

  static GPUMEM_DEVICE void load_tile(auto& producer, Dense::Buffers& buffers,
                                      const Dense::SourceA& a, const TensorMap& b,
                                      const Shape& shape, const Tile& tile) {
    const RowLoader rows{b, round_up(ceil_div(tile.height, Cluster::kX), kHeightStep)};
    const KRange range{.first = 0, .count = Dense::k_blocks(shape)};
    if (tile.m + Config::kTileM > shape.m) [[unlikely]] {
      Dense::load_stages(producer, buffers, Dense::A::clipped(a, tile.m, shape.m), rows, tile,
                         range);
    } else {
      Dense::load_stages(producer, buffers, Dense::A::whole(a), rows, tile, range);
    }
  }

 private:
  // The CTAs that share the rows each fetch a slice. The last slice may reach past the height.
  struct RowLoader {
    GPUMEM_DEVICE u32 bytes() const { return Cluster::kX * slice_rows * kSwizzleRowBytes; }

    GPUMEM_DEVICE void load(Dense::TileB& destination, Mbarrier& full, const WorkTile& tile,
                            u32 k_block) const {
      const u32 row = Cluster::x() * slice_rows;
      const MatrixCoords<Config::kBatchAxesB> coords(k_block * Dense::TileB::kBlockK, tile.n + row,
                                                     tile);
      if constexpr (Cluster::kX > 1) {
        cp_async_bulk_tensor_shared_cluster_global_multicast<Config::kEvictionB>(
            destination.rows[row], map, full, coords.values, Cluster::same_y_mask());
      } else {
        cp_async_bulk_tensor_shared_cluster_global<Config::kEvictionB>(destination.rows[row], map,
                                                                       full, coords.values);
      }
    }

    const TensorMap& map;
    u32 slice_rows;
  };
};

template <class Config>
struct FineHeightMainLoop : WgmmaMainLoop<Config> {
  using Consumers = HopperConsumers<Config>;

  static GPUMEM_DEVICE void run(auto& reader, const auto& stages,
                                const WgmmaMainLoop<Config>::Buffers& /*own*/, u32 first_row,
                                u32 k_blocks, Consumers::Accumulators& sums, auto overlap) {
    constexpr u32 kLeast = Config::kTileN - (kHeightsInKernel - 1) * kHeightStep;
    run_one_of<kLeast, kHeightsInKernel>(reader, stages, first_row, k_blocks, sums, overlap);
  }

 private:
  // The tile's height is one of the `Count` from `Least` up.
  template <u32 Least, u32 Count>
  static GPUMEM_DEVICE void run_one_of(auto& reader, const auto& stages, u32 first_row,
                                       u32 k_blocks, Consumers::Accumulators& sums, auto overlap) {
    if constexpr (Count > 1) {
      constexpr u32 kMiddle = Least + Count / 2 * kHeightStep;
      if (reader.height < kMiddle) {
        run_one_of<Least, Count / 2>(reader, stages, first_row, k_blocks, sums, overlap);
      } else {
        run_one_of<kMiddle, Count / 2>(reader, stages, first_row, k_blocks, sums, overlap);
      }
    } else {
      WgmmaAccumulator<Least> own[Consumers::kSlabs];
      wgmma_main_loop<Config::kKGroupSize>(reader.consumer, stages, first_row, k_blocks, own,
                                           overlap);
      // ptxas gives both arrays the same registers.
#pragma unroll
      for (u32 slab = 0; slab < Consumers::kSlabs; ++slab) {
#pragma unroll
        for (u32 i = 0; i < Config::kTileN / 2; ++i) {
          sums[slab].values[i] = i < Least / 2 ? own[slab].values[i] : 0;
        }
      }
    }
  }
};

}  // namespace gpumem::kernels
