// A ragged product on Hopper: the persistent kernel's loader, main loop and epilogue, under a
// scheduler that reads the group sizes.
//
// With ragged rows, a tile starts where its group does and may load rows of the next, whose sums
// are dropped. With a ragged K, whole blocks are loaded, and what is not the group's is cleared.
#pragma once

#include "gemm_operands.cuh"
#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/operand_tile.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/tile_scheduler.cuh"
#include "gpumem/tile_store.cuh"
#include "gpumem/warp.cuh"
#include "gpumem/wgmma.cuh"
#include "gpumem/wgmma_epilogue.cuh"
#include "gpumem/wgmma_main_loop.cuh"
#include "group_cursor.cuh"
#include "masking_consumer.cuh"
#include "ragged_scheduler.cuh"
#include "ragged_store.cuh"

namespace gpumem::kernels {

template <class Config>
class HopperRaggedGemm {
  static constexpr u32 kConsumerWarps = Config::kConsumers * kWarpsPerWarpgroup;
  static constexpr u32 kRowsPerConsumer = Config::kTileM / Config::kConsumers;
  static constexpr u32 kSlabs = kRowsPerConsumer / kWgmmaM;

  using Operands = GemmOperands<Config, kConsumerWarps>;
  using Cluster = typename Operands::Cluster;
  using Ring = typename Operands::Ring;
  using Stage = OperandStage<typename Operands::TileA, typename Operands::TileB>;
  using WholeStore =
      TmaChunkStore<Config::kResultType, Config::kStagingBuffers, Config::kRaggedDepth ? 1 : 0>;
  using Store = RaggedStore<WholeStore>;

  struct Shared {
    typename Operands::Buffers buffers;
    typename WholeStore::Staging staging[kConsumerWarps];
    Ring pipeline;
  };

  // The loading warp has a scheduler to hold too: (2 * 224 + 56) * 128 of the 64K registers.
  static constexpr bool kMovesRegisters = Config::kConsumers == 2;
  static constexpr u32 kConsumerRegisters = 224;
  static constexpr u32 kProducerRegisters = 56;

  static_assert(Config::kKGroupSize == 1 && !Config::kClips, "it has neither");
  static_assert(Config::kThreads == (Config::kConsumers + 1) * kWarpgroupSize &&
                    Config::kSharedBytes >= sizeof(Shared) &&
                    Config::kBoxRowsC == Store::Chunk::kRows,
                "the host would launch this kernel with the wrong sizes");

 public:
  static GPUMEM_DEVICE void run(const TensorMap& a, const TensorMap& b, const RaggedResult& c,
                                const RaggedGroups& groups, const GemmShape& shape, u32 band) {
    Shared& shared = *external_memory<Shared>();
    const u32 warp = warp_index();
    if (warp == kConsumerWarps && elect_one_sync()) {
      Operands::prefetch_maps(a, b);
      prefetch_tensor_map(c.map);
      shared.pipeline.init();
    }
    __syncwarp();
    if constexpr (Cluster::kSize > 1) {
      cluster_sync_relaxed();
    } else {
      __syncthreads();
    }

    if (warp >= kConsumerWarps) {
      if constexpr (kMovesRegisters) warpgroup_release_registers<kProducerRegisters>();
      if (warp > kConsumerWarps) return;
      typename Ring::Producer producer(shared.pipeline);
      for_each_tile(groups, shape, band, [&](const WorkTile& tile, Depth depth) {
        Operands::load_tile(producer, shared.buffers, a, b, shape, tile, blocks_of(depth));
      });
      producer.drain();
    } else {
      if constexpr (kMovesRegisters) warpgroup_claim_registers<kConsumerRegisters>();
      consume(shared, Store(c, shape.m, shape.n, shared.staging[warp]), groups, shape, band,
              warp / kWarpsPerWarpgroup * kRowsPerConsumer);
    }
  }

 private:
  template <class Visit>
  static GPUMEM_DEVICE void for_each_tile(const RaggedGroups& groups, const GemmShape& shape,
                                          u32 band, Visit visit) {
    constexpr u32 kM = Config::kTileM;
    constexpr u32 kN = Config::kTileN;
    if constexpr (Config::kRaggedDepth) {
      for_each_tile_of_ragged_depth<kM, kN, Cluster>(groups, shape, band, visit);
    } else {
      for_each_tile_of_ragged_rows<kM, kN, Cluster>(groups, shape, band, visit);
    }
  }

  static GPUMEM_DEVICE KRange blocks_of(Depth depth) {
    const u32 first = depth.begin / Stage::A::kBlockK;
    const u32 end = depth.begin == depth.end ? first : ceil_div(depth.end, Stage::A::kBlockK);
    return {.first = first, .count = end - first};
  }

  static GPUMEM_DEVICE void consume(Shared& shared, const Store& store, const RaggedGroups& groups,
                                    const GemmShape& shape, u32 band, u32 first_row) {
    typename Ring::Consumer consumer(shared.pipeline);
    WgmmaEpilogue<Store, Config::kTileN, kSlabs, Config::kHeldChunks> epilogue(store, first_row);
    const auto overlap = [&] { epilogue.step(); };
    for_each_tile(groups, shape, band, [&](const WorkTile& tile, Depth depth) {
      const u32 k_blocks = blocks_of(depth).count;
      if (k_blocks == 0) {
        return store.template store_zeros<Config::kTileM, Config::kTileN, kConsumerWarps>(tile);
      }
      WgmmaAccumulator<Config::kTileN> accumulators[kSlabs];
      if constexpr (Config::kRaggedDepth) {
        MaskingConsumer masking(consumer, shared.buffers, depth);
        wgmma_main_loop(masking, shared.buffers, first_row, k_blocks, accumulators, overlap);
      } else {
        wgmma_main_loop(consumer, shared.buffers, first_row, k_blocks, accumulators, overlap);
      }
      epilogue.take(accumulators, tile);
    });
    epilogue.drain();
  }
};

}  // namespace gpumem::kernels
