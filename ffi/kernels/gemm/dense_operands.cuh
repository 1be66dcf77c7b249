// The operands of a plain product, which TMA loads. Other operands build on these.
#pragma once

#include "gemm/clipped_loader.cuh"
#include "gemm/gated_loader.cuh"
#include "gpumem/common.cuh"
#include "gpumem/load_ab.cuh"
#include "gpumem/operand_tile.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/tile_scheduler.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

// Makes an operand's loaders. `whole` suits any tile, and `clipped` is quicker at the edge.
template <class Source, Operand Side, class Tile, class Cluster, u32 Axes, CacheEviction Hint>
struct OperandLoaders {
  using Loader = TmaTileLoader<Side, Tile, Cluster, Axes, Hint>;
  static GPUMEM_DEVICE void prefetch(const TensorMap& map) { prefetch_tensor_map(map); }
  static GPUMEM_DEVICE void prefetch(const ClippedSource& source) { prefetch(source.whole); }
  static GPUMEM_DEVICE Loader whole(const TensorMap& map) { return Loader(map); }
  static GPUMEM_DEVICE Loader whole(const ClippedSource& source) { return Loader(source.whole); }
  static GPUMEM_DEVICE ClippedTileLoader<Side, Tile, Cluster, Axes, Hint> clipped(
      const ClippedSource& source, u32 origin, u32 extent) {
    return {source, origin, extent};
  }
};

template <Operand Side, class Tile, class Cluster, u32 Axes, CacheEviction Hint>
struct OperandLoaders<TwoWeights, Side, Tile, Cluster, Axes, Hint> {
  using Loader = GatedTileLoader<Side, Tile, Cluster, Axes, Hint>;
  static GPUMEM_DEVICE void prefetch(const TwoWeights& weights) {
    prefetch_tensor_map(weights.gate);
    prefetch_tensor_map(weights.up);
  }
  static GPUMEM_DEVICE Loader whole(const TwoWeights& weights) { return Loader(weights); }
  static GPUMEM_DEVICE Loader clipped(const TwoWeights& weights, u32 /*origin*/, u32 /*extent*/) {
    return whole(weights);
  }
};

template <class Config>
struct DenseOperands {
  using Cluster = Config::Cluster;

  // An N-major tile is loaded in whole panels, even if the last is multiplied only in part.
  static constexpr u32 kLoadedColumns =
      round_up(Config::kTileN / Cluster::kCtaGroup, Config::kOrderB == Major::K ? 1 : 64);

  // With two products, the weights' tile has half its columns from each. They are B, unless the
  // host has swapped the operands.
  static constexpr bool kSwapped = requires { requires Config::kTransposed; };
  static constexpr u32 kArraysInA = kSwapped ? Config::kProducts : 1;
  static constexpr u32 kArraysInB = kSwapped ? 1 : Config::kProducts;
  static constexpr u32 kResultRows = Config::kTileM / kArraysInA;
  static constexpr u32 kResultColumns = Config::kTileN / kArraysInB;

  using OneArray = detail::If<Config::kClips, ClippedSource, TensorMap>;
  using SourceA = detail::If<kArraysInA == 2, TwoWeights, OneArray>;
  using SourceB = detail::If<kArraysInB == 2, TwoWeights, OneArray>;
  using Order = BandedTileOrder<kResultRows, kResultColumns, Config::kBatchRank, Cluster>;
  using TileA = OperandTile<Config::kOperandType, Config::kOrderA, Config::kTileM>;
  using TileB = OperandTile<Config::kOperandTypeB, Config::kOrderB, kLoadedColumns>;
  using A =
      OperandLoaders<SourceA, Operand::A, TileA, Cluster, Config::kBatchAxesA, Config::kEvictionA>;
  using B =
      OperandLoaders<SourceB, Operand::B, TileB, Cluster, Config::kBatchAxesB, Config::kEvictionB>;
  using Buffers = OperandStage<TileA, TileB>[Config::kStages * Config::kKGroupSize];
  using Shape = GemmShape;
  using Tile = WorkTile;

  static constexpr u32 kLoadingWarps = 1;
  static constexpr u32 kCopyingThreads = 0;

  static_assert(Config::kBoxRowsA == A::Loader::kBoxRows &&
                    Config::kBoxRowsB == B::Loader::kBoxRows,
                "the host would launch this kernel with the wrong sizes");

  static GPUMEM_DEVICE void prefetch_maps(const SourceA& a, const SourceB& b) {
    A::prefetch(a);
    B::prefetch(b);
  }

  static GPUMEM_DEVICE StaticTileScheduler<Order> scheduler(const GemmShape& shape, u32 band) {
    return StaticTileScheduler(Order(shape, band));
  }

  static GPUMEM_DEVICE u32 k_blocks(const GemmShape& shape, const WorkTile& /*tile*/ = {}) {
    return ceil_div(shape.k, TileA::kBlockK);
  }

  static GPUMEM_DEVICE GemmShape bounds(const GemmShape& shape, const WorkTile& /*tile*/) {
    return shape;
  }

  template <class Consumer>
  static GPUMEM_DEVICE Consumer& reader(Consumer& consumer, Buffers& /*buffers*/,
                                        const WorkTile& /*tile*/) {
    return consumer;
  }

  static GPUMEM_DEVICE void load_tile(auto& producer, Buffers& buffers, const SourceA& a,
                                      const SourceB& b, const GemmShape& shape,
                                      const WorkTile& tile) {
    load_range(producer, buffers, a, b, shape, tile, {.first = 0, .count = k_blocks(shape)});
  }

  static GPUMEM_DEVICE void load_range(auto& producer, Buffers& buffers, const SourceA& a,
                                       const SourceB& b, const GemmShape& shape,
                                       const WorkTile& tile, KRange range) {
    if constexpr (Config::kClips) {
      if (tile.m + kResultRows > shape.m || tile.n + kLoadedColumns / kArraysInB > shape.n)
          [[unlikely]] {
        return load_stages(producer, buffers, A::clipped(a, tile.m, shape.m),
                           B::clipped(b, tile.n, shape.n), tile, range);
      }
    }
    load_stages(producer, buffers, A::whole(a), B::whole(b), tile, range);
  }

 protected:
  static GPUMEM_DEVICE void load_stages(auto& producer, Buffers& buffers, const auto& a,
                                        const auto& b, const WorkTile& tile, KRange range) {
#pragma unroll 1
    for (u32 k_block = 0; k_block < range.count; k_block += Config::kKGroupSize) {
      load_AB<Config::kKGroupSize>(producer, buffers, a, b, tile, range.first + k_block);
    }
  }
};

}  // namespace gpumem::kernels
