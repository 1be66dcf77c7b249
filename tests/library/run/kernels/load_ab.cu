// The test defines the constants: see Case in test_load_ab.py.
#include "gpumem/load_ab.cuh"
#include "gpumem/pipeline.cuh"
#include "gpumem/vector.cuh"
#include "gpumem/wgmma_main_loop.cuh"

using namespace gpumem;

using Cluster = ClusterGrid<kX, kY, kCtaGroup>;
using TileA = OperandTile<Dtype::BF16, kOrderA, kRowsA, kSwizzleA, kDepthBytes>;
using TileB = OperandTile<Dtype::BF16, kOrderB, kRowsB, kSwizzleB, kDepthBytes>;
using Buffer = OperandStage<TileA, TileB>;
using Ring = Pipeline<kStages, kWarpsPerWarpgroup, Cluster>;

struct Shared {
  Buffer buffers[kStages * kGroupSize];
  Ring pipeline;
};

// With kOwnMasks, CTAs or pairs are ranked along y first, which a ClusterGrid cannot describe.
struct Place {
  u32 group = block_rank_in_cluster() / kCtaGroup;
  u32 half = block_rank_in_cluster() % kCtaGroup;
  u32 x = kOwnMasks ? group / kY * kCtaGroup + half : Cluster::x();
  u32 y = kOwnMasks ? group % kY : Cluster::y();
  u16 same_a = along<1>() << (group / kY * kY * kCtaGroup + half);
  u16 same_b = along<2>() << (y * kCtaGroup + half);
  // A leader releases a stage to both CTAs of each pair that has loaded for it.
  u16 peers = (same_a | same_b) * along<0>();

  template <u32 Axis>
  static GPUMEM_DEVICE u16 along() {
    return cluster_mask_base<kCtaGroup, kY, kX / kCtaGroup, Axis>();
  }
};

// Makes a loader or a consumer, with or without a mask.
template <class Part, class Argument>
GPUMEM_DEVICE Part make(Argument& argument, u16 mask) {
  if constexpr (kOwnMasks)
    return Part(argument, mask);
  else
    return Part(argument);
}

// Cluster i works on matrix i of the batch. Warp 4 produces, and warps 0 to 3 run consume().
template <class Consume>
GPUMEM_DEVICE void run_pipeline(const TensorMap& a, const TensorMap& b, u32 k_blocks,
                                Consume consume) {
  Shared& shared = *external_memory<Shared>();
  if (threadIdx.x == 0) shared.pipeline.init();
  __syncwarp();
  cluster_sync();

  const Place place;
  if (warp_index() == kWarpsPerWarpgroup) {
    const WorkTile tile{.m = place.x * kRowsA,
                        .n = place.y * kCtaGroup * kRowsB,
                        .batch = {blockIdx.x / Cluster::kSize}};
    const auto loader_a = make<TmaTileLoader<Operand::A, TileA, Cluster, 1>>(a, place.same_a);
    const auto loader_b = make<TmaTileLoader<Operand::B, TileB, Cluster, 1>>(b, place.same_b);
    Ring::Producer producer(shared.pipeline);
    for (u32 k_block = 0; k_block < k_blocks; k_block += kGroupSize) {
      load_AB<kGroupSize>(producer, shared.buffers, loader_a, loader_b, tile, k_block);
    }
    producer.drain();
  } else if (Cluster::leads_group()) {
    auto consumer = make<Ring::Consumer>(shared.pipeline, place.peers);
    consume(consumer, shared.buffers);
  }
}

// Writes out each CTA's buffer for each block of K. A pair's leader reads both CTAs' buffers, as
// the tensor cores would.
__global__ void record_buffers(const __grid_constant__ TensorMap a,
                               const __grid_constant__ TensorMap b, u32 k_blocks,
                               Vector<u32, 4>* out) {
  using Piece = Vector<u32, 4>;
  constexpr u32 kPieces = sizeof(Buffer) / sizeof(Piece);
  run_pipeline(a, b, k_blocks, [&](Ring::Consumer& consumer, Buffer* buffers) {
    const u32 rank = block_rank_in_cluster();
    for (u32 k_block = 0; k_block < k_blocks; k_block += kGroupSize) {
      Buffer* group = buffers + consumer.acquire() * kGroupSize;
      // The wait acquires only within the CTA.
      if constexpr (kCtaGroup == 2) __threadfence();
      // A producer that did not wait for every reader would overwrite a slow one's stage.
      __nanosleep((rank / kCtaGroup + k_block / kGroupSize) % 3 * 20'000);
      for (u32 v = 0; v < kCtaGroup; ++v) {
        const void* from = v == 0 ? group : __cluster_map_shared_rank(group, rank + v);
        Piece* to = out + ((blockIdx.x + v) * k_blocks + k_block) * kPieces;
        for (u32 i = threadIdx.x; i < kGroupSize * kPieces; i += kWarpgroupSize) {
          to[i] = static_cast<const Piece*>(from)[i];
        }
      }
      __syncwarp();
      consumer.release();
    }
  });
}

// Writes each CTA's tile of A times B transposed.
template <u32 N>
__global__ void multiply(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                         u32 k_blocks, float* out) {
  run_pipeline(a, b, k_blocks, [&](Ring::Consumer& consumer, auto& buffers) {
    WgmmaAccumulator<N> sums[1];
    wgmma_main_loop<kGroupSize>(consumer, buffers, 0, k_blocks, sums, [] {});
#pragma unroll
    for (u32 i = 0; i < N / 2; ++i) {
      const u32 row = threadIdx.x / kWarpSize * 16 + lane_index() / 4 + i / 2 % 2 * 8;
      const u32 column = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
      out[(blockIdx.x * kWgmmaM + row) * N + column] = sums[0].values[i];
    }
  });
}
