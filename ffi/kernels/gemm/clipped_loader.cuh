// Loads a tile that hangs over the edge of its matrix, without the part that lies outside.
//
// On an H100, TMA takes several times as long to fill a row with zeros as to fetch one, so such a
// tile would be the slowest of its wave. The rows that are left out keep stale bits, which reach
// only sums that are never stored.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/load_ab.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/operand_tile.cuh"
#include "gpumem/options.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

// Two maps of one array. If it is K-major, a box of `edge` has the rows that whole boxes leave
// over, or one row if they leave none. If not, the two are the same.
struct ClippedSource {
  const TensorMap& whole;
  const TensorMap& edge;
};

template <Operand Side, class Tile, class Cluster, u32 BatchAxes, CacheEviction Eviction>
class ClippedTileLoader : TmaTileLoader<Side, Tile, Cluster, BatchAxes, Eviction> {
  using Whole = TmaTileLoader<Side, Tile, Cluster, BatchAxes, Eviction>;
  using Whole::kBoxRows;
  using Whole::kSliceRows;
  static constexpr bool kIsKMajor = Tile::kOrder == Major::K;
  static_assert(Cluster::kCtaGroup == 1, "a pair's leader would have to count for both");

 public:
  // A loader serves one tile, which starts at `origin`. `extent` is the result's M or N.
  GPUMEM_DEVICE ClippedTileLoader(const ClippedSource& source, u32 origin, u32 extent)
      : Whole(source.whole),
        source_(source),
        origin_(origin),
        inside_(extent - min(origin, extent)),
        edge_rows_(kIsKMajor ? max(extent % kBoxRows, 1U) : kBoxRows) {}

  // Counts the bytes of the whole tile, whichever CTAs send them.
  GPUMEM_DEVICE u32 bytes() const {
    u32 rows = 0;
#pragma unroll
    for (u32 row = 0; row < Tile::kExtent; row += kBoxRows) {
      if (is_sent(row, row % kSliceRows)) rows += is_whole(row) ? kBoxRows : edge_rows_;
    }
    return rows * kSwizzleRowBytes;
  }

  GPUMEM_DEVICE void load(Tile& destination, Mbarrier& full, const WorkTile& tile,
                          u32 k_block) const {
#pragma unroll
    for (u32 in_slice = 0; in_slice < kSliceRows; in_slice += kBoxRows) {
      const u32 row = this->first_row() + in_slice;
      if (!is_sent(row, in_slice)) break;
      // A box that lies outside reads the start of the matrix instead.
      const u32 origin = start_of(row) < inside_ ? origin_ : 0 - start_of(row);
      const TensorMap& map = is_whole(row) ? source_.whole : source_.edge;
      this->load_box(map, destination, full, tile, origin, k_block * Tile::kBlockK, row);
    }
  }

 private:
  // The first element of M or N in the box at `row`, counted from the tile's.
  static GPUMEM_DEVICE u32 start_of(u32 row) { return kIsKMajor ? row : row - row % Tile::kBlockK; }

  GPUMEM_DEVICE bool is_whole(u32 row) const { return !kIsKMajor || row + kBoxRows <= inside_; }

  // Each CTA sends at least one box. Its peers wait for that box, so they cannot get a whole ring
  // of stages ahead and arrive twice in one phase of this CTA's empty barrier.
  GPUMEM_DEVICE bool is_sent(u32 row, u32 in_slice) const {
    return in_slice == 0 || start_of(row) < inside_;
  }

  ClippedSource source_;
  u32 origin_;
  u32 inside_;
  u32 edge_rows_;
};

}  // namespace gpumem::kernels
