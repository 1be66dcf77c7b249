// C = A * B on Hopper: a persistent, warp-specialised kernel.
//
// One producer warp fills a ring of shared-memory stages by TMA, sharing the loads with its
// cluster. One or two consumer warpgroups multiply the stages with wgmma, each for its own rows of
// the tile, and store each finished tile while they multiply the next. In the ping-pong schedule
// the two take whole tiles in turn instead, so that one stores while the other multiplies.
//
// With stream-K, some of its tiles are parts of tiles, whose sums meet before the epilogue.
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

// An epilogue that stores in its own way, with no `Store`, checks the box for itself.
template <class Config>
GPUMEM_CONSTEXPR bool result_box_fits_store() {
  if constexpr (requires { typename Config::Store; }) {
    return Config::kBoxRowsC == Config::Store::Chunk::kRows;
  }
  return true;
}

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

  static constexpr bool kSharesTiles = SharingOperands<Operands, typename Consumers::Accumulators>;

  // Two consumers need more than an even share of the 64K registers: (2 * 232 + 40) * 128.
  static constexpr bool kMovesRegisters = Config::kConsumers == 2;
  static constexpr u32 kConsumerRegisters = 232;
  static constexpr u32 kProducerRegisters = 40;

  static_assert(!Config::kPingPong || Config::kConsumers == 2, "ping-pong takes two consumers");
  static_assert(Config::kThreads == (Config::kConsumers + 1) * kWarpgroupSize &&
                    Config::kSharedBytes >= sizeof(Shared) && result_box_fits_store<Config>(),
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
      // Only a few registers can carry a value across the claim, and stream-K has none to spare.
      const u32 own = kSharesTiles ? warp_index() : warp;
      const u32 warpgroup = own / kWarpsPerWarpgroup;
      const u32 first_row = Consumers::first_row(own);
      Epilogue epilogue(c, shape, shared.staging[own], shared.epilogue, own);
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
      if (is_whole(tile)) epilogue.expect(tile);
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
      if constexpr (kSharesTiles) {
        combine_and_take(epilogue, accumulators, shape, tile);
      } else {
        epilogue.take(accumulators, tile);
      }
    });
    epilogue.drain();
  }

  // Only the warp that is left with a tile's whole sums takes them to its epilogue.
  static GPUMEM_DEVICE void combine_and_take(Epilogue& epilogue, Consumers::Accumulators& sums,
                                             const Shape& shape, const Tile& tile) {
    if (!is_whole(tile)) {
      const auto combine = [&] { return Operands::combine(sums, shape, tile, warp_index()); };
      if (!with_spare_registers(epilogue, combine)) return;
      epilogue.expect(tile);
    }
    // An epilogue reads float32 sums as integers. If it read the array that `combine` adds to, the
    // compiler would keep them in both types, and spill. ptxas drops these moves.
    typename Consumers::Accumulators copy;
#pragma unroll
    for (u32 slab = 0; slab < Consumers::kSlabs; ++slab) {
#pragma unroll
      for (u32 i = 0; i < Config::kTileN / 2; ++i) {
        asm volatile("mov.f32 %0, %1;" : "=f"(copy[slab].values[i]) : "f"(sums[slab].values[i]));
      }
    }
    epilogue.take(copy, tile);
  }

  static GPUMEM_DEVICE bool is_whole(const Tile& tile) {
    if constexpr (kSharesTiles) return Operands::is_whole(tile);
    return true;
  }

  static GPUMEM_DEVICE bool with_spare_registers(Epilogue& epilogue, auto work) {
    if constexpr (requires { epilogue.lend_registers(work); }) {
      return epilogue.lend_registers(work);
    } else {
      return work();
    }
  }
};

}  // namespace gpumem::kernels
