// The producer's side of a product: filling pipeline stages by TMA, multicast across a cluster.
#pragma once

#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/detail/expect_map.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/operand_tile.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem {

// Loads one operand. The CTAs that need the same tile (A: those with one x; B: those with one y)
// each fetch a slice of its rows and multicast it to all of them.
//
// `Tile` is what one CTA holds. In a pair, that is its own rows of A, from the work tile's m, and
// half v of the pair's columns of B, which start at the work tile's n.
//
// The tensor map has the tile's swizzle, and a box of kBoxRows rows that are as wide as that. The
// two operands' tiles may differ in their swizzles.
template <Operand Side, class Tile, class Cluster, u32 BatchAxes,
          CacheEviction Eviction = CacheEviction::EVICT_NORMAL>
class TmaTileLoader {
 protected:
  static constexpr u32 kSharers = Side == Operand::A ? Cluster::kY : Cluster::kGroupsX;
  // Rows are counted through all the tile's panels.
  static constexpr u32 kSliceRows = Tile::kPanels * Tile::kPanelRows / kSharers;
  static_assert(Tile::kPanels * Tile::kPanelRows % (kSharers * kSwizzleAtomRows) == 0,
                "each CTA's slice of a tile must be a multiple of 8 rows");
  static constexpr u32 kRunRows = gcd(kSliceRows, Tile::kPanelRows);

 public:
  // A box has at most 256 rows, and cannot cross from one slice or panel into the next.
  static constexpr u32 kBoxRows = kRunRows / ceil_div(kRunRows, 256);
  static_assert(kBoxRows % kSwizzleAtomRows == 0 && kRunRows % kBoxRows == 0,
                "a slice of over 256 rows must divide into boxes of a multiple of 8");

  GPUMEM_DEVICE explicit TmaTileLoader(const TensorMap& map)
      : map_(map),
        first_row_((Side == Operand::A ? Cluster::y() : Cluster::peer_cta_coord().u) * kSliceRows),
        sharers_(Side == Operand::A ? Cluster::same_x_mask() : Cluster::same_y_mask()) {
    expect(map);
  }

  // For CTAs that are not ranked as a ClusterGrid has them, which then gives only their numbers.
  // `sharers` has a bit for the rank of each CTA that needs this tile, this one's included: Y of
  // them for A, and X / CtaGroup for B. Each of those passes the same mask, and A's has no other
  // CTA in common with B's. The pipeline's consumers must be given both.
  GPUMEM_DEVICE TmaTileLoader(const TensorMap& map, u16 sharers)
      : map_(map), first_row_(own_place_in(sharers) * kSliceRows), sharers_(sharers) {
    expect(map);
  }

  // One thread calls it.
  GPUMEM_DEVICE void load(Tile& destination, Mbarrier& full, const WorkTile& tile,
                          u32 k_block) const {
    load_from(destination, full, tile, k_block * Tile::kBlockK);
  }

  // The same, for the block that starts at element `k`. In a K-major tile, that is a multiple of 16
  // bytes.
  GPUMEM_DEVICE void load_from(Tile& destination, Mbarrier& full, const WorkTile& tile,
                               u32 k) const {
    u32 mn = Side == Operand::A ? tile.m : tile.n;
    if constexpr (Side == Operand::B && Cluster::kCtaGroup == 2) {
      mn += Cluster::peer_cta_coord().v * Tile::kExtent;
    }
#pragma unroll
    for (u32 box = 0; box < kSliceRows / kBoxRows; ++box) {
      load_box(map_, destination, full, tile, mn, k, first_row_ + box * kBoxRows);
    }
  }

 protected:
  GPUMEM_DEVICE u32 first_row() const { return first_row_; }

  // The box at `row` of the tile that starts at element `mn`.
  GPUMEM_DEVICE void load_box(const TensorMap& map, Tile& destination, Mbarrier& full,
                              const WorkTile& tile, u32 mn, u32 k, u32 row) const {
    const auto coords = coords_of(tile, mn, k, row);
    if constexpr (kSharers > 1) {
      cp_async_bulk_tensor_shared_cluster_global_multicast<Eviction, Cluster::kCtaGroup>(
          destination.rows[row], map, full, coords.values, sharers_);
    } else {
      cp_async_bulk_tensor_shared_cluster_global<Eviction, Cluster::kCtaGroup>(
          destination.rows[row], map, full, coords.values);
    }
  }

 private:
  static GPUMEM_DEVICE u32 own_place_in(u16 mask) {
    return __popc(mask & ((1U << block_rank_in_cluster<detail::TargetOf<BatchAxes>>()) - 1));
  }

  static GPUMEM_DEVICE void expect(const TensorMap& map) {
    detail::expect_map<"TmaTileLoader", Tile::kType, MatrixCoords<BatchAxes>::kRank, kBoxRows,
                       Tile::kSwizzleBytes>(map);
  }

  // The first two cases are the commonest tiles, for which the general form compiles to more code.
  static GPUMEM_DEVICE MatrixCoords<BatchAxes> coords_of(const WorkTile& tile, u32 mn, u32 k,
                                                         u32 row) {
    constexpr bool kIsKMajor = Tile::kOrder == Major::K;
    const u32 in_panel = row % Tile::kPanelRows;
    if constexpr (kIsKMajor && Tile::kPanels == 1) {
      return {k, mn + row, tile};
    } else if constexpr (!kIsKMajor && Tile::kPanelRows == Tile::kPanelWidth) {
      return {mn + row - in_panel, k + in_panel, tile};
    } else {
      const u32 column = row / Tile::kPanelRows * Tile::kPanelWidth;
      return {(kIsKMajor ? k : mn) + column, (kIsKMajor ? mn : k) + in_panel, tile};
    }
  }

  const TensorMap& map_;
  u32 first_row_;
  u16 sharers_;
};

namespace detail {

// Only a TmaTileLoader is checked. Any other kind of loader passes.
template <class Loader, Operand Side, class Cluster>
inline constexpr bool kLoaderFits = true;

template <Operand Side, class Tile, class Cluster, u32 Axes, CacheEviction Hint, Operand Wanted,
          class Grid>
inline constexpr bool kLoaderFits<TmaTileLoader<Side, Tile, Cluster, Axes, Hint>, Wanted, Grid> =
    // NOLINTNEXTLINE(modernize-avoid-c-style-cast): it takes an enum argument for a cast.
    Side == Wanted && Cluster::kX == Grid::kX && Cluster::kY == Grid::kY &&
    Cluster::kCtaGroup == Grid::kCtaGroup;

// A loader fills the whole of its tile, unless it has a bytes() that says otherwise.
template <class Tile, class Loader>
GPUMEM_DEVICE u32 loaded_bytes(const Loader& loader) {
  if constexpr (requires { loader.bytes(); }) {
    return loader.bytes();
  } else {
    return sizeof(Tile);
  }
}

}  // namespace detail

// Fills the pipeline's next stage with `KGroupSize` blocks of K of both operands, from `k_block`
// on. Block j of stage s goes to buffers[s * KGroupSize + j]. A group is always loaded whole, so
// blocks past the end of K arrive as zeros. The `cta_group` is that of the pipeline's ClusterGrid.
//
// One whole warp in each CTA of the cluster calls it, all with the same sequence of blocks.
template <u32 KGroupSize = 1, class Producer, class Stage, u32 Buffers, class LoaderA,
          class LoaderB>
GPUMEM_DEVICE void load_AB(Producer& producer, Stage (&buffers)[Buffers], const LoaderA& a,
                           const LoaderB& b, const WorkTile& tile, u32 k_block,
                           SourceLocation caller = SourceLocation::here()) {
  using Cluster = typename Producer::Grid;
  detail::check_k_groups<Buffers, KGroupSize, Producer::kStages>();
  static_assert(detail::kLoaderFits<LoaderA, Operand::A, Cluster> &&
                    detail::kLoaderFits<LoaderB, Operand::B, Cluster>,
                "load_AB takes A's loader, then B's, both for the pipeline's ClusterGrid");
  static_assert(Stage::A::kBlockK == Stage::B::kBlockK, "both tiles hold the same block of K");

  const u32 stage = detail::acquire_for(producer, caller);
  if (elect_one_sync()) {
    Mbarrier& full = producer.full(stage);
    // The slices that peers send count too. Theirs may land first: the phase cannot complete
    // before this arrival.
    if (Cluster::leads_group()) {
      const u32 bytes =
          detail::loaded_bytes<typename Stage::A>(a) + detail::loaded_bytes<typename Stage::B>(b);
      full.arrive_and_expect_bytes(Cluster::kCtaGroup * KGroupSize * bytes);
    }
#pragma unroll
    for (u32 j = 0; j < KGroupSize; ++j) {
      Stage& buffer = buffers[stage * KGroupSize + j];
      a.load(buffer.a, full, tile, k_block + j);
      b.load(buffer.b, full, tile, k_block + j);
    }
  }
}

}  // namespace gpumem
