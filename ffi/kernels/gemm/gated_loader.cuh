// Makes one tile from the same columns of two weights, so that one main loop gives both products.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/load_ab.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/operand_tile.cuh"
#include "gpumem/options.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

struct TwoWeights {
  const TensorMap& gate;
  const TensorMap& up;
};

// The gate fills the first half of the tile, and so of the accumulators. In a pair of CTAs, which
// holds half of B in each, each CTA loads one weight.
template <Operand Side, class Tile, class Cluster, u32 BatchAxes, CacheEviction Eviction>
class GatedTileLoader {
  static constexpr bool kPaired = Cluster::kCtaGroup == 2;
  using Half = OperandTile<Tile::kType, Tile::kOrder, Tile::kExtent / (kPaired ? 1 : 2)>;
  using Loader = TmaTileLoader<Side, Half, Cluster, BatchAxes, Eviction>;
  static_assert(Side == Operand::B || !kPaired, "a pair divides only B");

 public:
  static constexpr u32 kBoxRows = Loader::kBoxRows;

  GPUMEM_DEVICE explicit GatedTileLoader(const TwoWeights& weights)
      : first_(Cluster::leads_group() ? weights.gate : weights.up), second_(weights.up) {}

  GPUMEM_DEVICE void load(Tile& destination, Mbarrier& full, const WorkTile& tile,
                          u32 k_block) const {
    load_from(destination, full, tile, k_block * Tile::kBlockK);
  }

  GPUMEM_DEVICE void load_from(Tile& destination, Mbarrier& full, WorkTile tile, u32 k) const {
    // The loader would move a pair's second CTA on to the next columns.
    if (!Cluster::leads_group()) tile.n -= Half::kExtent;
    Half* halves = reinterpret_cast<Half*>(&destination);
    first_.load_from(halves[0], full, tile, k);
    if constexpr (!kPaired) second_.load_from(halves[1], full, tile, k);
  }

 private:
  Loader first_;
  Loader second_;
};

}  // namespace gpumem::kernels
