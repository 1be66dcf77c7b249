// The operands of a convolution: A is the patch matrix, through an im2col tensor map.
//
// The convolution and its input gradient multiply that by the filter, one tap after another. The
// weight gradient multiplies its transpose by the cotangent. It has few tiles and a deep K, so the
// result's batch axis counts parts of K, which sum_parts.cuh then adds.
#pragma once

#include "conv/im2col_loader.cuh"
#include "gemm/dense_operands.cuh"
#include "gpumem/common.cuh"
#include "gpumem/load_ab.cuh"
#include "gpumem/operand_tile.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/tile_scheduler.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

// A stack of matrices, one for each tap.
struct Filter {
  const TensorMap& map;
  u32 first_tap;
  i32 tap_step;  // An input gradient takes the taps backwards.
};

template <class Config>
class ConvOperands : public DenseOperands<Config> {
  using Dense = DenseOperands<Config>;
  using TileA = typename Dense::TileA;
  static constexpr u32 kRank = Config::kSpatialRank;
  static constexpr bool kSumsPositions = Config::kOrderA == Major::MN;

 public:
  using typename Dense::Buffers;
  using typename Dense::Cluster;
  using SourceA = Im2colSource<kRank>;
  using SourceB = detail::If<kSumsPositions, TensorMap, Filter>;

  static GPUMEM_DEVICE void prefetch_maps(const SourceA& a, const SourceB& b) {
    if constexpr (kSumsPositions) {
      Dense::prefetch_maps(a.map, b);
    } else {
      Dense::prefetch_maps(a.map, b.map);
    }
  }

  static GPUMEM_DEVICE u32 k_blocks(const GemmShape& shape, const WorkTile& tile) {
    return kSumsPositions ? part_of_k(shape, tile).count : Dense::k_blocks(shape);
  }

  static GPUMEM_DEVICE void load_tile(auto& producer, Buffers& buffers, const SourceA& a,
                                      const SourceB& b, const GemmShape& shape,
                                      const WorkTile& tile) {
    if constexpr (kSumsPositions) {
      load_positions(producer, buffers, a, b, part_of_k(shape, tile), tile);
    } else {
      load_taps(producer, buffers, a, b, shape.m, tile);
    }
  }

 private:
  using Loader = detail::If<kSumsPositions, PatchColumnLoader<TileA, Cluster, kRank>,
                            PatchRowLoader<TileA, Cluster, kRank>>;

  static_assert(Config::kKGroupSize == 1 && !Config::kClips && size_of(TileA::kType) == 2);
  static_assert(Config::kBoxPixels == Loader::kBoxPixels,
                "the host would launch this kernel with the wrong sizes");

  static GPUMEM_DEVICE KRange part_of_k(const GemmShape& shape, const WorkTile& tile) {
    return KRange::part_of(Dense::k_blocks(shape), tile.batch[0], shape.batch[0]);
  }

  static GPUMEM_DEVICE void load_taps(auto& producer, Buffers& buffers, const SourceA& image,
                                      const Filter& filter, u32 rows, WorkTile tile) {
    Loader patches(image, tile.m, rows);
    const auto weights = Dense::B::whole(filter.map);
    // The taps of one block of channels read mostly the same cache lines, so they run in a row. If
    // there are just two blocks, both fit in the cache, and are faster to read together.
    const u32 together = image.channel_blocks == 2 ? 2 : 1;
#pragma unroll 1
    for (u32 first = 0; first < image.channel_blocks; first += together) {
      tile.batch[0] = filter.first_tap;
#pragma unroll 1
      for (u32 tap = 0; tap < image.taps; ++tap) {
#pragma unroll 1
        for (u32 k_block = first; k_block < first + together; ++k_block) {
          load_AB(producer, buffers, patches, weights, tile, k_block);
        }
        patches.next_tap();
        tile.batch[0] += filter.tap_step;
      }
    }
  }

  static GPUMEM_DEVICE void load_positions(auto& producer, Buffers& buffers, const SourceA& image,
                                           const TensorMap& cotangent, KRange range,
                                           const WorkTile& tile) {
    Loader patches(image, tile.m, range.first);
    const auto rows = Dense::B::whole(cotangent);
#pragma unroll 1
    for (u32 k_block = range.first; k_block < range.first + range.count; ++k_block) {
      load_AB(producer, buffers, patches, rows, tile, k_block);
      patches.next_block();
    }
  }
};

}  // namespace gpumem::kernels
