// C = A * B by cp.async and mma.sync, for sm_80, sm_86, sm_89 and sm_120. Later cards can run it.
//
// A CTA computes one tile and exits. Its warps fill a ring of stages together, and each multiplies
// 64 columns by up to 64 rows. The grid's y divides K; each y writes a result of its own, and
// sum_parts.cuh adds those.
#pragma once

#include "gemm/fused_store.cuh"
#include "gpumem/async_copy_loader.cuh"
#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/copier_store.cuh"
#include "gpumem/mma_sync_main_loop.cuh"
#include "gpumem/operand_tile.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/tile_scheduler.cuh"
#include "gpumem/warp.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

template <class Config>
class MmaSyncGemm {
  static constexpr u32 kWarps = Config::kThreads / kWarpSize;
  static constexpr u32 kColumnsPerWarp = 64;
  static constexpr u32 kWarpsAlongN = Config::kTileN / kColumnsPerWarp;
  static constexpr u32 kRowsPerWarp = Config::kTileM / (kWarps / kWarpsAlongN);
  static constexpr u32 kSlabs = kRowsPerWarp / 16;
  // An M-major tile is loaded in whole panels, even if only a part is multiplied.
  static constexpr u32 kLoadedRows = round_up(Config::kTileM, Config::kOrderA == Major::K ? 1 : 64);

  using Order =
      BandedTileOrder<Config::kTileM, Config::kTileN, Config::kBatchRank, ClusterGrid<1, 1>>;
  using TileA = OperandTile<Config::kOperandType, Config::kOrderA, kLoadedRows>;
  using TileB = OperandTile<Config::kOperandType, Config::kOrderB, Config::kTileN>;
  using LoaderA = AsyncCopyTileLoader<TileA, Config::kThreads, Config::kEvictionA>;
  using LoaderB = AsyncCopyTileLoader<TileB, Config::kThreads, Config::kEvictionB>;
  using Store =
      CopierChunkStore<Config::kResultType, Config::kResultAlignment, /*WithStmatrix=*/false>;
  using Chunk = typename Store::Chunk;

  union Shared {
    OperandStage<TileA, TileB> stages[Config::kStages];
    typename Store::Staging staging[kWarps];
  };

  static_assert(kWarps * kSlabs * 16 * kColumnsPerWarp == Config::kTileM * Config::kTileN &&
                    Config::kSharedBytes == sizeof(Shared),
                "the host would launch this kernel with the wrong sizes");

 public:
  // K is cut into `gridDim.y` parts, and each needs at least one block of it.
  static GPUMEM_DEVICE void run(const StridedMatrices& a, const StridedMatrices& b,
                                DestinationOf<Config, StridedMatrices> c, const GemmShape& shape,
                                u32 band, u64 split_stride) {
    Shared& shared = *external_memory<Shared>();
    const u32 warp = warp_index();
    const u32 first_row = warp / kWarpsAlongN * kRowsPerWarp;
    const u32 first_column = warp % kWarpsAlongN * kColumnsPerWarp;
    const WorkTile tile = Order(shape, band).tile_in(blockIdx.x);
    const KRange range = KRange::part_of(ceil_div(shape.k, TileA::kBlockK), blockIdx.y, gridDim.y);
    const u32 k = range.first * TileA::kBlockK;

    WarpTile<kSlabs, kColumnsPerWarp> own;
    mma_sync_main_loop(shared.stages, LoaderA(a, tile, tile.m, shape.m, k, shape.k),
                       LoaderB(b, tile, tile.n, shape.n, k, shape.k), first_row, first_column,
                       range.count, own);

    if constexpr (Config::kFused) {
      using Epilogue = FusedStore<Config, Store, kWarps, kSlabs, 16, kColumnsPerWarp>;
      typename Epilogue::Buffers none;
      Epilogue(c, shape.m, shape.n, shared.staging[warp], none, first_row, first_column)
          .store_registers(tile, [&](u32 slab) { return own.sums[slab]; });
    } else {
      c.data = static_cast<u8*>(c.data) + blockIdx.y * split_stride;
      Store store(c, shape.m, shape.n, shared.staging[warp]);
#pragma unroll
      for (u32 slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
        for (u32 column = 0; column < kColumnsPerWarp; column += Chunk::kColumns) {
          store.store(Chunk::from(&own.sums[slab][column / 2]), tile, first_row + slab * 16,
                      first_column + column);
        }
      }
    }
  }
};

}  // namespace gpumem::kernels
