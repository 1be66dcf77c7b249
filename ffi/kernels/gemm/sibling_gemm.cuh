// The products of the same rows with several weights, such as attention's three projections, in one
// launch. A thin product spends microseconds in starting and ending, while memory idles.
//
// Each product has a run of the grid's clusters, which do as they would in the split kernel.
#pragma once

#include "gemm/hopper_split_gemm.cuh"
#include "gpumem/common.cuh"
#include "gpumem/tile_scheduler.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

template <class Config>
class SiblingGemm {
  using Source = Config::Operands::OneArray;
  static constexpr u32 kCount = Config::kSiblings;

 public:
  struct Sibling {
    Source weights;
    StridedMatrices c;
    u32 columns;
    u32 first_block;
  };

  static GPUMEM_DEVICE void run(const Source& x, const Sibling (&siblings)[kCount], u32 rows, u32 k,
                                u32 band, u32 layers) {
    const Sibling own = sibling_of(blockIdx.x / (layers * Config::Cluster::kSize), siblings);
    constexpr bool kSwapped = Config::kTransposed;
    const GemmShape shape{
        kSwapped ? own.columns : rows, kSwapped ? rows : own.columns, k, {1, 1, 1}};
    HopperSplitGemm<Config>::run(kSwapped ? own.weights : x, kSwapped ? x : own.weights, own.c,
                                 shape, band, /*split_stride=*/0, layers, own.first_block);
  }

 private:
  // Tries each in turn, because a run-time index would move them all to local memory.
  template <u32 Index = 0>
  static GPUMEM_DEVICE Sibling sibling_of(u32 block, const Sibling (&siblings)[kCount]) {
    if constexpr (Index + 1 < kCount) {
      if (block >= siblings[Index + 1].first_block) return sibling_of<Index + 1>(block, siblings);
    }
    return siblings[Index];
  }
};

}  // namespace gpumem::kernels
