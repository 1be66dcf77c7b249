// How Hopper's consumers share a tile, and the usual main loop and epilogues.
#pragma once

#include "gemm/fused_store.cuh"
#include "gemm/parts.cuh"
#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/wgmma.cuh"
#include "gpumem/wgmma_epilogue.cuh"
#include "gpumem/wgmma_main_loop.cuh"

namespace gpumem::kernels {

// A consumer is a warpgroup. It computes `kSlabs` slabs of a tile, each of 64 rows.
template <class Config>
struct HopperConsumers {
  static constexpr u32 kWarps = Config::kConsumers * kWarpsPerWarpgroup;
  static constexpr u32 kPerTile = Config::kPingPong ? 1 : Config::kConsumers;
  static constexpr u32 kSlabs = Config::kTileM / kPerTile / kWgmmaM;
  using Accumulators = WgmmaAccumulator<Config::kTileN>[kSlabs];
  static_assert(Config::kTileM == kPerTile * kSlabs * kWgmmaM,
                "each consumer takes a multiple of 64 rows");

  // The first row of the warpgroup that `warp` belongs to.
  static GPUMEM_DEVICE u32 first_row(u32 warp) {
    return Config::kPingPong ? 0 : warp / kWarpsPerWarpgroup * (kSlabs * kWgmmaM);
  }
};

// Waits until the whole cluster has initialised its barriers. Only they need publishing, and their
// init() has fenced them, so the cluster's barrier can be relaxed.
template <class Cluster>
GPUMEM_DEVICE void sync_after_barrier_init() {
  __syncwarp();
  if constexpr (Cluster::kSize > 1) {
    cluster_sync_relaxed<detail::TargetOf<Cluster::kSize>>();
  } else {
    __syncthreads();
  }
}

template <class T, class Config>
concept HopperMainLoop =
    GemmMainLoop<T, typename Config::Operands, typename HopperConsumers<Config>::Accumulators>;

// The consumers are their own epilogue warps, so the next main loop calls `step` for any stores
// that were deferred.
template <class T, class Config>
concept HopperEpilogue = GemmEpilogue<T, typename HopperConsumers<Config>::Accumulators> &&
                         requires(T epilogue, T::Destination c) {
                           T::prefetch_maps(c);
                           epilogue.step();
                         };

// The default main loop, in which the tensor cores accumulate over all of K.
template <class Config>
struct WgmmaMainLoop {
  struct Sources {};
  struct Buffers {};
  static constexpr u32 kCopyingThreads = 0;
  static constexpr bool kHoldsOnlySums = true;
  static_assert(size_of(Config::kOperandType) > 1,
                "wgmma keeps too few bits of 8-bit floats' sums");

  static GPUMEM_DEVICE void run(auto& reader, const auto& stages, const Buffers& /*own*/,
                                u32 first_row, u32 k_blocks, auto& accumulators, auto overlap) {
    wgmma_main_loop<Config::kKGroupSize>(reader, stages, first_row, k_blocks, accumulators,
                                         overlap);
  }
};

// Rounds the sums, and hands them to `Config::Store`.
template <class Config, class Store = Config::Store, class Consumers = HopperConsumers<Config>>
struct HopperPlainEpilogue
    : WgmmaEpilogue<Store, Config::kTileN, Consumers::kSlabs, Config::kHeldChunks> {
  using Destination = Store::Destination;
  using Staging = Store::Staging;
  struct Buffers {};

  GPUMEM_DEVICE HopperPlainEpilogue(const Destination& c, const GemmShape& shape, Staging& staging,
                                    Buffers& /*buffers*/, u32 warp)
      : HopperPlainEpilogue::WgmmaEpilogue(Store(c, shape.m, shape.n, staging),
                                           Consumers::first_row(warp)) {}

  static GPUMEM_DEVICE void prefetch_maps(const Destination& c) {
    if constexpr (Store::kByTma) prefetch_tensor_map(c);
  }
  GPUMEM_DEVICE void expect(const WorkTile& /*tile*/) {}
};

// The registers that an epilogue may fill before the main loop. Stream-K needs all of its own.
template <class Config, class Consumers = HopperConsumers<Config>>
GPUMEM_CONSTEXPR u32 spare_registers() {
  constexpr bool kIsPlain = requires {
    Config::MainLoop::kHoldsOnlySums;
  } && !SharingOperands<typename Config::Operands, typename Consumers::Accumulators>;
  return kIsPlain && Consumers::kSlabs * Config::kTileN / 2 <= 128 ? 32 : 0;
}

// Applies `Config::Function` to the sums, and stores them at once: `step` has nothing to do.
template <class Config, class Consumers = HopperConsumers<Config>>
struct HopperFusedEpilogue
    : FusedStore<Config, typename Config::Store, Consumers::kWarps, Consumers::kSlabs, kWgmmaM,
                 Config::kTileN / Config::kProducts, spare_registers<Config>()> {
  using Fused = HopperFusedEpilogue::FusedStore;

  GPUMEM_DEVICE HopperFusedEpilogue(const FusedArrays<Config>& c, const GemmShape& shape,
                                    Fused::Staging& staging, Fused::Buffers& buffers, u32 warp)
      : Fused(c, shape.m, shape.n, staging, buffers,
              Consumers::first_row(warp) + warp % kWarpsPerWarpgroup * 16) {}

  static GPUMEM_DEVICE void prefetch_maps(const FusedArrays<Config>& /*c*/) {}
  GPUMEM_DEVICE void step() {}
  GPUMEM_DEVICE void take(const Consumers::Accumulators& accumulators, const WorkTile& tile) {
    this->store_registers(tile, [&](u32 slab) { return accumulators[slab].values; });
  }
};

}  // namespace gpumem::kernels
