// The operands of a ragged product. They differ from the dense ones in the scheduler, in where the
// loads start, and in that one may be gathered.
//
// With ragged rows, a tile may load rows of the next group, whose sums are dropped. With a ragged
// K, whole blocks are loaded, and what is not the group's is cleared.
#pragma once

#include "gemm/dense_operands.cuh"
#include "gpumem/common.cuh"
#include "gpumem/load_ab.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/operand_tile.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/warp.cuh"
#include "ragged/balanced_scheduler.cuh"
#include "ragged/gather_loader.cuh"
#include "ragged/ragged_consumer.cuh"
#include "ragged/ragged_scheduler.cuh"

namespace gpumem::kernels {

// Makes a loader's blocks of K start at element `first_k`.
template <class Loader, class Tile>
struct ShiftedLoader {
  GPUMEM_DEVICE void load(Tile& destination, Mbarrier& full, const WorkTile& tile,
                          u32 k_block) const {
    loader.load_from(destination, full, tile, first_k + k_block * Tile::kBlockK);
  }

  Loader loader;
  u32 first_k;
};

// One operand of each of two products, whose sum is computed as one product over both Ks.
struct TwoTerms {
  const TensorMap& first;
  const TensorMap& second;
};

// `Gather` is the card's loader from gather_loader.cuh.
template <class Config, template <class> class Gather>
class RaggedOperands : public DenseOperands<Config> {
  using Dense = DenseOperands<Config>;
  using TileA = typename Dense::TileA;
  using TileB = typename Dense::TileB;
  using Stage = OperandStage<TileA, TileB>;

  static constexpr u32 kBlockK = TileA::kBlockK;
  static constexpr bool kDepth = Config::kRaggedDepth;
  static constexpr bool kGathers = Config::kGathersA || Config::kGathersB;
  using Gatherer = Gather<detail::If<Config::kGathersB, TileB, TileA>>;
  static constexpr bool kTwoTerms = Config::kTerms == 2;
  template <bool Gathered, class Plain>
  using Source =
      detail::If<Gathered, typename Gatherer::Source, detail::If<kTwoTerms, TwoTerms, Plain>>;

 public:
  using typename Dense::Buffers;
  using typename Dense::Cluster;
  using SourceA = Source<Config::kGathersA, TensorMap>;
  using SourceB = Source<Config::kGathersB, typename Dense::SourceB>;
  using Shape = detail::If<Config::kBalanced, BalancedShape, RaggedShape>;
  using Tile = RaggedTile;
  using Scheduler = detail::If<
      Config::kBalanced,
      BalancedDepthScheduler<Config::kTileM, Dense::kResultColumns, kBlockK, Cluster>,
      RaggedTileScheduler<kDepth, Config::kTileM, Dense::kResultColumns, kBlockK, Cluster>>;

  static constexpr u32 kLoadingWarps = kGathers ? Gatherer::kWarps : 1;
  static constexpr u32 kCopyingThreads = kGathers ? Gatherer::kArrivals : 0;

  static_assert(Config::kKGroupSize == 1 && !Config::kClips && Config::kResultAlignment == 16);
  // A CTA that sent its peers nothing could get a whole ring of stages ahead of them.
  static_assert(!(Config::kGathersA && Cluster::kY > 1) && !(Config::kGathersB && Cluster::kX > 1),
                "a gathered operand is not shared");
  static_assert(!kGathers || Cluster::kCtaGroup == 1, "a gather credits its own CTA's barrier");
  static_assert(!kTwoTerms || !(kGathers || kDepth), "only plain rows have a second term");

  static GPUMEM_DEVICE void prefetch_maps(const SourceA& a, const SourceB& b) {
    if constexpr (kTwoTerms) {
      Dense::prefetch_maps(a.first, b.first);
    } else {
      if constexpr (!Config::kGathersA) Dense::A::prefetch(a);
      if constexpr (!Config::kGathersB) Dense::B::prefetch(b);
    }
  }

  static GPUMEM_DEVICE Scheduler scheduler(const Shape& shape, u32 band) { return {shape, band}; }

  static GPUMEM_DEVICE u32 k_blocks(const Shape& /*shape*/, const Tile& tile) {
    return Config::kTerms * blocks_of_a_term<Stage>(tile);
  }

  template <class Consumer>
  static GPUMEM_DEVICE RaggedConsumer<Consumer, Stage, kDepth, kCopyingThreads != 0> reader(
      Consumer& consumer, Buffers& buffers, const Tile& tile) {
    return {consumer, buffers, tile};
  }

  static GPUMEM_DEVICE void load_tile(auto& producer, Buffers& buffers, const SourceA& a,
                                      const SourceB& b, const Shape& shape, const Tile& tile) {
    if constexpr (Config::kGathersA) {
      gather_tile(producer, buffers, Gatherer(a), from_start<TileB>(Dense::B::whole(b), tile),
                  shape, tile);
    } else if constexpr (Config::kGathersB) {
      gather_tile(producer, buffers, Gatherer(b), from_start<TileA>(Dense::A::whole(a), tile),
                  shape, tile);
    } else if constexpr (kTwoTerms) {
      load_term(producer, buffers, a.first, b.first, tile);
      load_term(producer, buffers, a.second, b.second, tile);
    } else {
      load_term(producer, buffers, a, b, tile);
    }
  }

 private:
  template <class OperandTile, class Loader>
  static GPUMEM_DEVICE auto from_start(const Loader& loader, const Tile& tile) {
    return ShiftedLoader<Loader, OperandTile>{loader, first_k_of<Stage>(tile)};
  }

  static GPUMEM_DEVICE void load_term(auto& producer, Buffers& buffers, const TensorMap& a,
                                      const typename Dense::SourceB& b, const Tile& tile) {
    const auto loader_a = from_start<TileA>(Dense::A::whole(a), tile);
    const auto loader_b = from_start<TileB>(Dense::B::whole(b), tile);
#pragma unroll 1
    for (u32 k_block = 0; k_block < blocks_of_a_term<Stage>(tile); ++k_block) {
      load_AB(producer, buffers, loader_a, loader_b, tile, k_block);
    }
  }

  // Fills a tile's stages as load_AB does, but gathers one operand. TMA loads the `other`.
  static GPUMEM_DEVICE void gather_tile(auto& producer, Buffers& buffers, Gatherer gatherer,
                                        const auto& other, const Shape& shape, const Tile& tile) {
    constexpr u32 kBytes = Gatherer::kBytes + (Config::kGathersA ? sizeof(TileB) : sizeof(TileA));
    const bool starts_tma = warp_index() % kLoadingWarps == 0;
    const u32 origin = Config::kGathersA ? tile.m : tile.n;
    const u32 end = kDepth ? min(tile.k_end, shape.k) : end_row_of(tile);
    auto indices = gatherer.read(kDepth ? tile.k_begin : tile.m, end);
    if constexpr (!kDepth) gatherer.pick(indices);
#pragma unroll 1
    for (u32 k_block = 0; k_block < k_blocks(shape, tile); ++k_block) {
      const u32 k = tile.k_begin + k_block * kBlockK;
      if constexpr (kDepth) {
        gatherer.pick(indices);
        // The next block's indices are read now, so that they do not queue behind these copies.
        indices = gatherer.read(k + kBlockK, end);
      }
      const u32 stage = producer.acquire();
      Mbarrier& full = producer.full(stage);
      if (starts_tma && elect_one_sync()) {
        full.arrive_and_expect_bytes(kBytes);
        other.load(side<!Config::kGathersA>(buffers[stage]), full, tile, k_block);
      }
      gatherer.load(side<Config::kGathersA>(buffers[stage]), full, kDepth ? origin : k);
    }
  }

  template <bool IsA>
  static GPUMEM_DEVICE auto& side(Stage& stage) {
    if constexpr (IsA) {
      return stage.a;
    } else {
      return stage.b;
    }
  }
};

}  // namespace gpumem::kernels
