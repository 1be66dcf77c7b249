// C = A * B on Blackwell: a persistent, warp-specialised kernel. It has not run on hardware.
//
// One warp fills a ring of shared-memory stages by TMA, as on Hopper. Another multiplies them into
// one of two accumulators in tensor memory, while four more store the other accumulator. A seventh
// asks for further tiles. In a pair of CTAs, the leader's MMA warp multiplies for both.
//
// A ragged product is the same kernel, with other `Operands` and their own scheduler.
#pragma once

#include "fused_store.cuh"
#include "gather_loader.cuh"
#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/dynamic_tile_scheduler.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/tcgen05_main_loop.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/tmem.cuh"
#include "gpumem/tmem_allocation.cuh"
#include "gpumem/tmem_epilogue.cuh"
#include "gpumem/tmem_pipeline.cuh"
#include "gpumem/warp.cuh"
#include "ragged_operands.cuh"

namespace gpumem::kernels {

template <class Config>
class BlackwellGemm {
  // The epilogue's warps come first, because a warp's number decides which rows it can read.
  static constexpr u32 kEpilogueWarps = kWarpsPerWarpgroup;
  static constexpr u32 kLoadWarp = kEpilogueWarps;
  static constexpr u32 kMmaWarp = kLoadWarp + 1;
  static constexpr u32 kSchedulerWarp = kMmaWarp + 1;
  static constexpr u32 kCtaGroup = Config::kCtaGroup;

  using Operands = OperandsOf<Config, /*ConsumerWarps=*/1, TmaGather>;
  using Cluster = typename Operands::Cluster;
  using Order = typename Operands::Order;
  using Accumulators = TmemPipeline<2, Config::kTileN, Cluster>;
  using Store = StoreOf<Config>;
  using Shape = typename Operands::Shape;
  using Tile = typename Operands::Tile;
  using SourceA = typename Operands::SourceA;
  using SourceB = typename Operands::SourceB;
  using Destination = DestinationOf<Config, typename Store::Destination>;

  // Every CTA's epilogue and loading warps, and every leader's MMA warp.
  static constexpr u32 kTileReaders =
      Cluster::kSize * (kEpilogueWarps + 1) + Cluster::kSize / kCtaGroup;
  using DynamicScheduler = DynamicTileScheduler<Order, kTileReaders>;

  struct Shared {
    typename Operands::Buffers buffers;
    typename Store::Staging staging[kEpilogueWarps];
    typename Operands::Ring pipeline;
    Accumulators accumulators;
    typename DynamicScheduler::Mailbox mailbox;
    TmemAddress tmem;
    MatrixBuffers<kEpilogueWarps, Config::kTmaOperands> matrices;
  };

  static constexpr u32 kSharedBytesPerSm = 228 * 1024;
  static_assert(Config::kThreads == (kSchedulerWarp + 1) * kWarpSize &&
                    Config::kSharedBytes >= sizeof(Shared) &&
                    Config::kBoxRowsC == Store::Chunk::kRows,
                "the host would launch this kernel with the wrong sizes");
  static_assert(Config::kSharedBytes <= kSharedBytesPerSm - 1024,
                "the stages do not fit in shared memory");
  // Two clusters on the same SMs could each hold tensor memory that the other is waiting for.
  static_assert(2 * Config::kSharedBytes > kSharedBytesPerSm, "a CTA must have its SM to itself");

 public:
  static GPUMEM_DEVICE void run(const SourceA& a, const SourceB& b, const Destination& c,
                                const Shape& shape, u32 band) {
    Shared& shared = *external_memory<Shared>();
    const u32 warp = warp_index();
    if (warp == kLoadWarp && elect_one_sync()) {
      Operands::prefetch_maps(a, b);
      shared.pipeline.init();
      shared.accumulators.init();
      shared.mailbox.init();
    }
    // This publishes the barriers, and a pair cannot allocate before both its CTAs are running.
    synchronise_cluster();
    if (warp == kMmaWarp) {
      tcgen05_alloc<kTmemColumns, kCtaGroup>(shared.tmem);
      tcgen05_relinquish_alloc_permit<kCtaGroup>();
    }
    // The leader's MMAs write to its peer's tensor memory too, so both must have theirs.
    synchronise_cluster();
    const TmemAddress tmem = shared.tmem;

    if constexpr (Config::kDynamicSchedule) {
      const DynamicScheduler scheduler(Order(shape, band), shared.mailbox,
                                       /*reads_ahead=*/warp < kEpilogueWarps);
      if (warp == kSchedulerWarp && block_rank_in_cluster() == 0) scheduler.ask_until_refused();
      work(shared, scheduler, warp, tmem, a, b, c, shape);
    } else {
      work(shared, Operands::scheduler(shape, band), warp, tmem, a, b, c, shape);
    }

    // After this nothing reads tensor memory, and no CTA will signal another.
    synchronise_cluster();
    if (warp == kMmaWarp) tcgen05_dealloc<kTmemColumns, kCtaGroup>(tmem);
  }

 private:
  template <class Scheduler>
  static GPUMEM_DEVICE void work(Shared& shared, const Scheduler& scheduler, u32 warp,
                                 TmemAddress tmem, const SourceA& a, const SourceB& b,
                                 const Destination& c, const Shape& shape) {
    if (warp == kLoadWarp) {
      Operands::produce(shared.pipeline, shared.buffers, scheduler, a, b, shape);
    } else if (warp == kMmaWarp && Cluster::leads_group()) {
      typename Operands::Ring::Consumer stages(shared.pipeline);
      typename Accumulators::Producer accumulators(shared.accumulators, tmem);
      scheduler.for_each_tile([&](const Tile& tile) {
        auto&& reader = Operands::reader(stages, shared.buffers, tile);
        tcgen05_main_loop<Config::kKGroupSize>(
            reader, shared.buffers, Operands::k_blocks(shape, tile), accumulators.acquire());
        accumulators.commit();
      });
    } else if (warp < kEpilogueWarps) {
      typename Accumulators::Consumer accumulators(shared.accumulators, tmem);
      if constexpr (Config::kFused) {
        FusedStore<Config, Store, kEpilogueWarps, 2, Store::Chunk::kRows, Operands::kResultColumns>
            store(c, shape.m, shape.n, shared.staging[warp], shared.matrices,
                  accumulators.first_row());
        scheduler.for_each_tile(
            [&](const WorkTile& tile) { fused_epilogue(accumulators, store, tile); });
        store.drain();
      } else {
        Store store(c, shape.m, shape.n, shared.staging[warp]);
        scheduler.for_each_tile(
            [&](const WorkTile& tile) { tmem_epilogue(accumulators, store, tile); });
        store.drain();
      }
    }
  }

  // Its two slabs are a warp's upper and lower fragments.
  template <class Fused>
  static GPUMEM_DEVICE void fused_epilogue(typename Accumulators::Consumer& accumulators,
                                           Fused& store, const WorkTile& tile) {
    using Chunk = typename Store::Chunk;
    constexpr TmemShape kFragment{.data_paths = 16, .bits = 256, .repeat = Chunk::kColumns / 8};
    store.expect(tile);
    const TmemAddress accumulator = accumulators.acquire();
    store.store_tile(tile, [&](u32 chunk, typename Fused::Sums& sums) {
      const TmemAddress slab{accumulator.addr + chunk % 2 * TMEM_LOWER_ROW_OFFSET};
      Vector<float, Chunk::kValuesPerLane> loaded[Config::kProducts];
#pragma unroll
      for (u32 i = 0; i < Config::kProducts; ++i) {
        const u32 column = i * Operands::kResultColumns + Fused::column_of(chunk);
        loaded[i] = (slab + column).template load_upper<float, kFragment>();
      }
      TmemAddress::wait_load<detail::TargetOf<kCtaGroup>>();
      memcpy(sums, loaded, sizeof(sums));
    });
    accumulators.release();
  }

  static GPUMEM_DEVICE void synchronise_cluster() {
    tcgen05_fence_before_thread_sync<detail::TargetOf<kCtaGroup>>();
    __syncwarp();
    if constexpr (Cluster::kSize > 1) {
      cluster_sync();
    } else {
      __syncthreads();
    }
    tcgen05_fence_after_thread_sync<detail::TargetOf<kCtaGroup>>();
  }
};

}  // namespace gpumem::kernels
