// C = A * B on Hopper: a persistent, warp-specialised kernel.
//
// One producer warp fills a ring of shared-memory stages by TMA, sharing the loads with its
// cluster. One or two consumer warpgroups multiply the stages with wgmma, each for its own rows of
// the tile, and store each finished tile while they multiply the next. In the ping-pong schedule
// the two take whole tiles in turn instead, so that one stores while the other multiplies.
//
// A ragged product is the same kernel, with other `Operands`. One of fp8 has another main loop, and
// a second producer warp for any scales.
#pragma once

#include "block_scales.cuh"
#include "fp8_main_loop.cuh"
#include "fused_store.cuh"
#include "gather_loader.cuh"
#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/turns.cuh"
#include "gpumem/warp.cuh"
#include "gpumem/wgmma.cuh"
#include "gpumem/wgmma_epilogue.cuh"
#include "gpumem/wgmma_main_loop.cuh"
#include "ragged_operands.cuh"

namespace gpumem::kernels {

// A `Config` may name its own `Operands`, as a template over the number of consumer warps.
template <class Config, u32 ConsumerWarps>
struct HopperOperands {
  using Type = OperandsOf<Config, ConsumerWarps, AsyncCopyGather>;
};

template <class Config, u32 ConsumerWarps>
  requires requires { typename Config::template Operands<ConsumerWarps>; }
struct HopperOperands<Config, ConsumerWarps> {
  using Type = typename Config::template Operands<ConsumerWarps>;
};

template <class Config>
class HopperGemm {
  static constexpr u32 kConsumerWarps = Config::kConsumers * kWarpsPerWarpgroup;
  static constexpr u32 kConsumersPerTile = Config::kPingPong ? 1 : Config::kConsumers;
  static constexpr u32 kRowsPerConsumer = Config::kTileM / kConsumersPerTile;
  static constexpr u32 kSlabs = kRowsPerConsumer / kWgmmaM;

  using Operands = typename HopperOperands<Config, kConsumersPerTile * kWarpsPerWarpgroup>::Type;
  using Ring = typename Operands::Ring;
  using Scheduler = typename Operands::Scheduler;
  using Shape = typename Operands::Shape;
  using Tile = typename Operands::Tile;
  using Store = StoreOf<Config>;
  using Destination = DestinationOf<Config, typename Store::Destination>;
  using Epilogue = typename detail::Conditional<
      Config::kFused,
      FusedStore<Config, Store, kConsumerWarps, kSlabs, kWgmmaM, Operands::kResultColumns>,
      WgmmaEpilogue<Store, Config::kTileN, kSlabs, Config::kHeldChunks>>::Type;

  struct Shared {
    typename Operands::Buffers buffers;
    typename Store::Staging staging[kConsumerWarps];
    Ring pipeline;
    Turns turns;
    BlockScales<Config> scales;
    MatrixBuffers<kConsumerWarps, Config::kTmaOperands> matrices;
  };

  // Two consumers need more than an even share of the 64K registers: (2 * 232 + 40) * 128.
  static constexpr bool kMovesRegisters = Config::kConsumers == 2;
  static constexpr u32 kConsumerRegisters = 232;
  static constexpr u32 kProducerRegisters = 40;

  static_assert(Config::kTileM == kConsumersPerTile * kSlabs * kWgmmaM,
                "each consumer takes a multiple of 64 rows");
  static_assert(!Config::kPingPong || Config::kConsumers == 2, "ping-pong takes two consumers");
  static_assert(!is_fp8(Config::kOperandType) || (!Config::kPingPong && Config::kHeldChunks == 0),
                "the fp8 main loop has neither registers nor time to spare");
  static_assert(Config::kThreads == (Config::kConsumers + 1) * kWarpgroupSize &&
                    Config::kSharedBytes >= sizeof(Shared) &&
                    Config::kBoxRowsC == Store::Chunk::kRows,
                "the host would launch this kernel with the wrong sizes");

 public:
  static GPUMEM_DEVICE void run(const typename Operands::SourceA& a,
                                const typename Operands::SourceB& b, const Destination& c,
                                const Shape& shape, u32 band, const ScaleSources& scales = {}) {
    Shared& shared = *external_memory<Shared>();
    const u32 warp = warp_index();
    if (warp == kConsumerWarps && elect_one_sync()) {
      Operands::prefetch_maps(a, b);
      if constexpr (Store::kByTma && !Config::kFused) prefetch_tensor_map(c);
      if constexpr (Config::kPingPong) shared.turns.init();
      shared.pipeline.init();
    }
    __syncwarp();
    if constexpr (Operands::Cluster::kSize > 1) {
      // Only the barriers need publishing, and init() has fenced them.
      cluster_sync_relaxed();
    } else {
      __syncthreads();
    }

    const Scheduler scheduler = Operands::scheduler(shape, band);
    if (warp >= kConsumerWarps) {
      if constexpr (kMovesRegisters) warpgroup_release_registers<kProducerRegisters>();
      produce(shared, scheduler, warp - kConsumerWarps, a, b, scales, shape);
    } else {
      if constexpr (kMovesRegisters) warpgroup_claim_registers<kConsumerRegisters>();
      const u32 warpgroup = warp / kWarpsPerWarpgroup;
      const u32 first_row = Config::kPingPong ? 0 : warpgroup * kRowsPerConsumer;
      Epilogue epilogue = make_epilogue(shared, c, shape, warp, first_row);
      if constexpr (Config::kPingPong) {
        consume_in_turns(shared, scheduler, shape, warpgroup, epilogue);
      } else {
        consume(shared, scheduler, shape, first_row, epilogue);
      }
    }
  }

 private:
  // `warp` counts those of the producers' warpgroup.
  static GPUMEM_DEVICE void produce(Shared& shared, const Scheduler& scheduler, u32 warp,
                                    const typename Operands::SourceA& a,
                                    const typename Operands::SourceB& b, const ScaleSources& scales,
                                    const Shape& shape) {
    if (warp < Operands::kLoadingWarps) {
      Operands::produce(shared.pipeline, shared.buffers, scheduler, a, b, shape);
    } else if constexpr (kScaleCopiers<Config> > 0) {
      if (warp == Operands::kLoadingWarps) {
        shared.scales.template produce<Operands>(shared.pipeline, scheduler, scales, shape);
      }
    }
  }

  static GPUMEM_DEVICE Epilogue make_epilogue(Shared& shared, const Destination& c,
                                              const GemmShape& shape, u32 warp, u32 first_row) {
    if constexpr (Config::kFused) {
      return {c,
              shape.m,
              shape.n,
              shared.staging[warp],
              shared.matrices,
              first_row + warp % kWarpsPerWarpgroup * Store::Chunk::kRows};
    } else {
      return {Store(c, shape.m, shape.n, shared.staging[warp]), first_row};
    }
  }

  static GPUMEM_DEVICE void consume(Shared& shared, const Scheduler& scheduler, const Shape& shape,
                                    u32 first_row, Epilogue& epilogue) {
    typename Ring::Consumer consumer(shared.pipeline);
    scheduler.for_each_tile([&](const Tile& tile) {
      const u32 k_blocks = Operands::k_blocks(shape, tile);
      if constexpr (Config::kFused) epilogue.expect(tile);
      WgmmaAccumulator<Config::kTileN> accumulators[kSlabs];
      auto&& reader = Operands::reader(consumer, shared.buffers, tile);
      if constexpr (is_fp8(Config::kOperandType)) {
        fp8_main_loop(reader, shared.buffers, shared.scales, first_row, k_blocks, accumulators);
      } else {
        wgmma_main_loop<Config::kKGroupSize>(reader, shared.buffers, first_row, k_blocks,
                                             accumulators, [&] { epilogue.step(); });
      }
      epilogue.take(accumulators, tile);
    });
    epilogue.drain();
  }

  static GPUMEM_DEVICE void consume_in_turns(Shared& shared, const Scheduler& scheduler,
                                             const Shape& shape, u32 warpgroup,
                                             Epilogue& epilogue) {
    typename Ring::Consumer consumer(shared.pipeline);
    Turns::Player turn(shared.turns, warpgroup);
    u32 tiles = 0;
    scheduler.for_each_tile([&](const Tile& tile) {
      const u32 k_blocks = Operands::k_blocks(shape, tile);
      u32 stages_left = ceil_div(k_blocks, Config::kKGroupSize);
      if (tiles++ % 2 != warpgroup) return consumer.skip(stages_left);
      if constexpr (Config::kFused) epilogue.expect(tile);
      WgmmaAccumulator<Config::kTileN> accumulators[kSlabs];
      auto&& reader = Operands::reader(consumer, shared.buffers, tile);
      turn.wait();
      // The turn passes while the last stage is being multiplied, so the tensor cores never idle.
      wgmma_main_loop<Config::kKGroupSize>(reader, shared.buffers, 0, k_blocks, accumulators, [&] {
        if (--stages_left == 0) turn.pass();
      });
      epilogue.take(accumulators, tile);
    });
    epilogue.drain();
  }
};

}  // namespace gpumem::kernels
