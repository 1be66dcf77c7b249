// C = A * B on Hopper: a persistent, warp-specialised kernel.
//
// One producer warp fills a ring of shared-memory stages by TMA, sharing the loads with its
// cluster. One or two consumer warpgroups multiply the stages with wgmma, each for its own rows of
// the tile, and store each finished tile while they multiply the next. In the ping-pong schedule
// the two take whole tiles in turn instead, so that one stores while the other multiplies.
//
// `Config` names the operands, the main loop and the epilogue: see parts.cuh.
#pragma once

#include "gemm/hopper_parts.cuh"
#include "gemm/parts.cuh"
#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/pipeline.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/turns.cuh"
#include "gpumem/warp.cuh"

namespace gpumem::kernels {

template <class Config>
  requires GemmOperands<typename Config::Operands> &&
           HopperMainLoop<typename Config::MainLoop, Config> &&
           HopperEpilogue<typename Config::Epilogue, Config>
class HopperGemm {
  using Operands = Config::Operands;
  using MainLoop = Config::MainLoop;
  using Epilogue = Config::Epilogue;
  using Consumers = HopperConsumers<Config>;
  using Shape = Operands::Shape;
  using Tile = Operands::Tile;
  using Ring =
      Pipeline<Config::kStages, Consumers::kPerTile * kWarpsPerWarpgroup, typename Config::Cluster,
               Operands::kCopyingThreads + MainLoop::kCopyingThreads>;

  struct Shared {
    Operands::Buffers stages;
    Epilogue::Staging staging[Consumers::kWarps];
    Ring pipeline;
    Turns turns;
    MainLoop::Buffers main_loop;
    Epilogue::Buffers epilogue;
  };

  // Two consumers need more than an even share of the 64K registers: (2 * 232 + 40) * 128.
  static constexpr bool kMovesRegisters = Config::kConsumers == 2;
  static constexpr u32 kConsumerRegisters = 232;
  static constexpr u32 kProducerRegisters = 40;

  static_assert(!Config::kPingPong || Config::kConsumers == 2, "ping-pong takes two consumers");
  static_assert(Config::kThreads == (Config::kConsumers + 1) * kWarpgroupSize &&
                    Config::kSharedBytes >= sizeof(Shared) &&
                    Config::kBoxRowsC == Config::Store::Chunk::kRows,
                "the host would launch this kernel with the wrong sizes");

 public:
  static GPUMEM_DEVICE void run(const Operands::SourceA& a, const Operands::SourceB& b,
                                const Epilogue::Destination& c, const Shape& shape, u32 band,
                                const MainLoop::Sources& main_loop_sources = {}) {
    Shared& shared = *external_memory<Shared>();
    const u32 warp = warp_index();
    if (warp == Consumers::kWarps && elect_one_sync()) {
      Operands::prefetch_maps(a, b);
      Epilogue::prefetch_maps(c);
      if constexpr (Config::kPingPong) shared.turns.init();
      if constexpr (MainLoop::kCopyingThreads > 0) shared.main_loop.init();
      shared.pipeline.init();
    }
    sync_after_barrier_init<typename Config::Cluster>();

    const auto scheduler = Operands::scheduler(shape, band);
    if (warp >= Consumers::kWarps) {
      if constexpr (kMovesRegisters) warpgroup_release_registers<kProducerRegisters>();
      const u32 producer_warp = warp - Consumers::kWarps;
      if (producer_warp < Operands::kLoadingWarps) {
        load_tiles<Operands>(shared.pipeline, scheduler, shared.stages, a, b, shape);
      } else if constexpr (MainLoop::kCopyingThreads > 0) {
        static_assert(Operands::kLoadingWarps + MainLoop::Buffers::kWarps <= kWarpsPerWarpgroup,
                      "the producer's warpgroup has too few warps");
        shared.main_loop.produce(producer_warp - Operands::kLoadingWarps, shared.pipeline,
                                 scheduler, main_loop_sources, shape);
      }
    } else {
      if constexpr (kMovesRegisters) warpgroup_claim_registers<kConsumerRegisters>();
      const u32 warpgroup = warp / kWarpsPerWarpgroup;
      const u32 first_row = Consumers::first_row(warp);
      Epilogue epilogue(c, shape, shared.staging[warp], shared.epilogue, warp);
      consume(shared, scheduler, shape, warpgroup, first_row, epilogue);
    }
  }

 private:
  static GPUMEM_DEVICE void consume(Shared& shared, const auto& scheduler, const Shape& shape,
                                    u32 warpgroup, u32 first_row, Epilogue& epilogue) {
    typename Ring::Consumer consumer(shared.pipeline);
    Turns::Player turn(shared.turns, warpgroup);
    u32 tiles = 0;
    scheduler.for_each_tile([&](const Tile& tile) {
      const u32 k_blocks = Operands::k_blocks(shape, tile);
      u32 stages_left = ceil_div(k_blocks, Config::kKGroupSize);
      if constexpr (Config::kPingPong) {
        if (tiles++ % 2 != warpgroup) return consumer.skip(stages_left);
      }
      epilogue.expect(tile);
      typename Consumers::Accumulators accumulators;
      auto&& reader = Operands::reader(consumer, shared.stages, tile);
      if constexpr (Config::kPingPong) turn.wait();
      const auto overlap = [&] {
        if constexpr (Config::kPingPong) {
          // The turn passes during the last stage's MMAs, so that the tensor cores never idle.
          if (--stages_left == 0) turn.pass();
        } else {
          epilogue.step();
        }
      };
      MainLoop::run(reader, shared.stages, shared.main_loop, first_row, k_blocks, accumulators,
                    overlap);
      epilogue.take(accumulators, tile);
    });
    epilogue.drain();
  }
};

}  // namespace gpumem::kernels
