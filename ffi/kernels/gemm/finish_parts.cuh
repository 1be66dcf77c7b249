// The second step of a split K with a fused epilogue: adds the workspace's parts, first to last,
// and applies the epilogue. A warp takes a piece of one row.
#pragma once

#include "gemm/fused_arrays.cuh"
#include "gemm/sum_parts.cuh"
#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/operand_tile.cuh"  // Major, which every Config names.
#include "gpumem/tile_scheduler.cuh"
#include "gpumem/warp.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

template <class Config>
struct FinishParts {
  static constexpr u32 kWidth = Config::kTileN / kWarpSize;
  using Order =
      BandedTileOrder<Config::kTileM, Config::kTileN, Config::kBatchRank, ClusterGrid<1, 1>>;

  static_assert(Config::kThreads == Config::kTileM * kWarpSize &&
                    Config::kResultAlignment % (kWidth * size_of(Config::kResultType)) == 0,
                "the host would launch this kernel with the wrong sizes");

  static GPUMEM_DEVICE void run(const StridedMatrices& first_part, const FusedArrays<Config>& c,
                                const GemmShape& shape, u32 band, u64 elements, u32 parts) {
    const WorkTile tile = Order(shape, band).tile_in(blockIdx.x);
    const u32 row = tile.m + threadIdx.x / kWarpSize;
    const u32 column = tile.n + lane_index() * kWidth;
    if (row >= shape.m || column >= shape.n) return;
    const u8* first = first_part.at(tile, row, u64{column} * sizeof(float));
    const Vector<float, kWidth> sums[] = {
        add_parts<kWidth>(reinterpret_cast<const float*>(first), elements, parts)};
    finish_elements(c, sums, tile, row, column);
  }
};

}  // namespace gpumem::kernels
