// The producer's side of a product: filling pipeline stages by TMA, multicast across a cluster.
#pragma once

#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/operand_tile.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem {

enum class Operand : u8 { A, B };

// Loads one operand. The CTAs that need the same tile (A: those with one x; B: those with one y)
// each fetch a slice of its rows and multicast it to all of them.
//
// The tensor map has a 128-byte swizzle and a box of 128 bytes by kBoxRows.
template <Operand Side, class Tile, class Cluster, u32 BatchAxes>
class TmaTileLoader {
  static constexpr u32 kSharers = Side == Operand::A ? Cluster::kY : Cluster::kX;
  static constexpr u32 kSliceRows = Tile::kExtent / kSharers;
  static_assert(Tile::kExtent % (kSharers * kSwizzleAtomRows) == 0,
                "each CTA's slice of a tile must be a multiple of 8 rows");

 public:
  // A box cannot cross from one panel of an MN-major tile into the next.
  static constexpr u32 kBoxRows =
      Tile::kOrder == Major::K ? kSliceRows : gcd(kSliceRows, Tile::kBlockK);

  GPUMEM_DEVICE explicit TmaTileLoader(const TensorMap& map)
      : map_(map),
        first_row_((Side == Operand::A ? Cluster::y() : Cluster::x()) * kSliceRows),
        sharers_(Side == Operand::A ? Cluster::same_x_mask() : Cluster::same_y_mask()) {}

  // One thread calls it.
  GPUMEM_DEVICE void load(Tile& destination, Mbarrier& full, const WorkTile& tile,
                          u32 k_block) const {
    const u32 mn = Side == Operand::A ? tile.m : tile.n;
    const u32 k = k_block * Tile::kBlockK;
#pragma unroll
    for (u32 box = 0; box < kSliceRows / kBoxRows; ++box) {
      const u32 row = first_row_ + box * kBoxRows;
      const u32 in_panel = row % Tile::kBlockK;
      const auto coords = Tile::kOrder == Major::K
                              ? MatrixCoords<BatchAxes>(k, mn + row, tile)
                              : MatrixCoords<BatchAxes>(mn + row - in_panel, k + in_panel, tile);
      if constexpr (kSharers > 1) {
        cp_async_bulk_tensor_shared_cluster_global_multicast(destination.rows[row], map_, full,
                                                             coords.values, sharers_);
      } else {
        cp_async_bulk_tensor_shared_cluster_global(destination.rows[row], map_, full,
                                                   coords.values);
      }
    }
  }

 private:
  const TensorMap& map_;
  u32 first_row_;
  u16 sharers_;
};

// Fills the pipeline's next stage with K block `k_block` of both operands. One whole warp in each
// CTA of the cluster calls it, all with the same sequence of blocks.
template <class Producer, class Stage, class LoaderA, class LoaderB>
GPUMEM_DEVICE void load_AB(Producer& producer, Stage* stages, const LoaderA& a, const LoaderB& b,
                           const WorkTile& tile, u32 k_block) {
  const u32 stage = producer.acquire();
  if (elect_one_sync()) {
    Mbarrier& full = producer.full(stage);
    // The slices that peers send count too. Theirs may land first: the phase cannot complete
    // before this arrival.
    full.arrive_and_expect_bytes(sizeof(Stage));
    a.load(stages[stage].a, full, tile, k_block);
    b.load(stages[stage].b, full, tile, k_block);
  }
}

}  // namespace gpumem
