// C = A * B on Hopper, where the result has too few tiles to fill the card: decoding, and small
// results with a long K.
//
// A cluster computes one block of tiles and exits. Its layers each take a part of K, through the
// persistent kernel's operands and main loop, and add their sums through shared memory. The grid's
// y divides K further; each y writes a result of its own, and sum_parts.cuh adds those.
//
// wgmma's M is at least 64 but its N can be 8, so for a result with few rows the host swaps the
// operands. `kTransposed` then turns the tile back.
#pragma once

#include "gemm/hopper_parts.cuh"
#include "gemm/layer_sums.cuh"
#include "gemm/parts.cuh"
#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/partial_tile.cuh"
#include "gpumem/pipeline.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/tile_scheduler.cuh"
#include "gpumem/warp.cuh"
#include "gpumem/wgmma.cuh"

namespace gpumem::kernels {

template <class Config>
  requires SplittableOperands<typename Config::Operands> &&
           HopperMainLoop<typename Config::MainLoop, Config>
class HopperSplitGemm {
  using Consumers = HopperConsumers<Config>;
  static constexpr u32 kConsumerWarps = Consumers::kWarps;
  static constexpr u32 kSlabs = Consumers::kSlabs;
  using Sums = LayerSums<Config>;
  static constexpr u32 kElementBytes = size_of(Config::kResultType);
  // Four lanes hold 32 bytes of a float32 row, which is a whole sector.
  static constexpr bool kCanStoreFragments =
      !Config::kTransposed && !Config::kFused && kElementBytes == 4 && Sums::kStoreWidth >= 2;

  using Operands = Config::Operands;
  using MainLoop = Config::MainLoop;
  using Layer = Config::Cluster;  // It is a ClusterLayer.
  using Ring = Pipeline<Config::kStages, kConsumerWarps, Layer>;
  using Destination = Sums::Destination;
  using Accumulators = Consumers::Accumulators;
  using Partial = Sums::Partial;

  struct Shared {
    union {
      Operands::Buffers stages;
      Partial partial;
    };
    Ring pipeline;
    MainLoop::Buffers main_loop;
  };

  static_assert(Operands::kLoadingWarps == 1 &&
                    Operands::kCopyingThreads + MainLoop::kCopyingThreads == 0,
                "this kernel has one producer warp, which loads by TMA");
  static_assert(Config::kThreads == (kConsumerWarps + 1) * kWarpSize &&
                    Config::kSharedBytes == sizeof(Shared),
                "the host would launch this kernel with the wrong sizes");

 public:
  // K is cut into `layers * gridDim.y` parts, and each needs at least one stage of it. The
  // grid's clusters before `first_block` belong to other products.
  static GPUMEM_DEVICE void run(const Operands::SourceA& a, const Operands::SourceB& b,
                                const Destination& c, const Operands::Shape& shape, u32 band,
                                u64 split_stride, u32 layers, u32 first_block = 0) {
    Shared& shared = *external_memory<Shared>();
    const u32 warp = warp_index();
    if (warp == kConsumerWarps && elect_one_sync()) {
      Operands::prefetch_maps(a, b);
      shared.pipeline.init();
    }
    const WorkTile tile = typename Operands::Order(shape, band)
                              .tile_in(blockIdx.x / (layers * Layer::kSize) - first_block);
    const KRange range = KRange::part_of<Config::kKGroupSize>(
        Operands::k_blocks(shape, tile), blockIdx.y * layers + Layer::index(), gridDim.y * layers);
    sync_after_barrier_init<Layer>();

    const u64 offset = blockIdx.y * split_stride;
    const bool stores_fragments = kCanStoreFragments && layers == 1;
    if (warp == kConsumerWarps) {
      typename Ring::Producer producer(shared.pipeline);
      Operands::load_range(producer, shared.stages, a, b, shape, tile, range);
      producer.drain();
    } else {
      typename Ring::Consumer consumer(shared.pipeline);
      Accumulators accumulators;
      const u32 first_row = Consumers::first_row(warp);
      MainLoop::run(consumer, shared.stages, shared.main_loop, first_row, range.count, accumulators,
                    [] {});
      const u32 own_row = first_row + warp % kWarpsPerWarpgroup * 16;
      if (stores_fragments) {
        store_fragments(accumulators, own_row, c, offset, tile, shape);
      } else {
        publish(accumulators, own_row, shared.partial);
      }
    }
    if (stores_fragments) return;

    Sums::wait_for_layers();
    Sums::store(shared.partial, layers, c, offset, tile, Operands::bounds(shape, tile));
    Sums::wait_for_readers();
  }

 private:
  static GPUMEM_DEVICE void publish(const Accumulators& accumulators, u32 first_row,
                                    Partial& partial) {
    // The sums overwrite the stages. Every load has landed, but other warps may still be reading.
    sync_warps<1, kConsumerWarps>();
    if constexpr (requires { MainLoop::write_sums(accumulators, partial); }) {
      MainLoop::write_sums(accumulators, partial);
    } else {
#pragma unroll
      for (u32 slab = 0; slab < kSlabs; ++slab) {
        partial.write(accumulators[slab].values, first_row + slab * kWgmmaM);
      }
    }
  }

  // With one layer there is nothing to add, so a workspace is written straight from registers.
  static GPUMEM_DEVICE void store_fragments(const Accumulators& accumulators, u32 first_row,
                                            const Destination& c, u64 offset, const WorkTile& tile,
                                            const GemmShape& shape) {
    if constexpr (kCanStoreFragments) {
      const u32 column = tile.n + lane_index() % 4 * 2;
#pragma unroll
      for (u32 half = 0; half < 2 * kSlabs; ++half) {
        const u32 row = tile.m + first_row + half / 2 * kWgmmaM + half % 2 * 8 + lane_index() / 4;
        if (row >= shape.m) continue;
        u8* first = c.at(tile, row, offset + u64{column} * kElementBytes);
#pragma unroll
        for (u32 step = 0; step < Config::kTileN; step += 8) {
          const float* pair = &accumulators[half / 2].values[step / 2 + half % 2 * 2];
          if (column + step >= shape.n) continue;
          store_rounded<Dtype::F32>(first + u64{step} * kElementBytes, {pair[0], pair[1]});
        }
      }
    }
  }
};

}  // namespace gpumem::kernels
