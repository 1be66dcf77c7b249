// Loads a convolution's patch matrix, which is never in memory, from its channels-last image.
//
// That matrix has a row for each position of the window, through all images of the batch, and a
// column for each tap and channel. One copy brings some rows of one tap's next 64 channels. What
// lies in the padding, past the last channel or past the last image arrives as zeros.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/operand_tile.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

// Each array lists the spatial axes, innermost first.
template <u32 Rank>
struct Im2colSource {
  const TensorMap& map;
  u32 channel_blocks;
  u32 taps;
  u32 positions[Rank];
  u32 window[Rank];
  u32 strides[Rank];
  u32 dilation[Rank];
  i32 lower_corner[Rank];
};

// A flat index as coordinates. It advances by additions, since a division takes as long as a stage.
template <u32 Rank>
struct Unravelled {
  static GPUMEM_DEVICE Unravelled of(u32 index, const u32 (&sizes)[Rank]) {
    Unravelled place;
#pragma unroll
    for (u32 axis = 0; axis < Rank; ++axis) {
      place.along[axis] = index % sizes[axis];
      index /= sizes[axis];
    }
    place.laps = index;
    return place;
  }

  GPUMEM_DEVICE void advance(const Unravelled& step, const u32 (&sizes)[Rank]) {
    u32 carry = 0;
#pragma unroll
    for (u32 axis = 0; axis < Rank; ++axis) {
      along[axis] += step.along[axis] + carry;
      carry = along[axis] >= sizes[axis] ? 1 : 0;
      if (carry != 0) along[axis] -= sizes[axis];
    }
    laps += step.laps + carry;
  }

  u32 along[Rank];
  u32 laps;  // How often the index has wrapped round. For a position, that is its image.
};

// Starts one copy, for every CTA of the cluster that needs the same tile of A.
template <class Cluster, u32 Rank>
GPUMEM_DEVICE void load_patches(void* destination, const Im2colSource<Rank>& source, Mbarrier& full,
                                const Unravelled<Rank>& position, const Unravelled<Rank>& tap,
                                u32 channel) {
  i32 coords[Rank + 2];
  u16 offsets[Rank];
  coords[0] = static_cast<i32>(channel);
  coords[Rank + 1] = static_cast<i32>(position.laps);
#pragma unroll
  for (u32 axis = 0; axis < Rank; ++axis) {
    const u32 moved = position.along[axis] * source.strides[axis];
    coords[axis + 1] = source.lower_corner[axis] + static_cast<i32>(moved);
    offsets[axis] = static_cast<u16>(tap.along[axis] * source.dilation[axis]);
  }
  if constexpr (Cluster::kY > 1) {
    cp_async_bulk_tensor_shared_cluster_global_im2col_multicast(
        destination, source.map, full, coords, offsets, Cluster::same_x_mask());
  } else {
    cp_async_bulk_tensor_shared_cluster_global_im2col(destination, source.map, full, coords,
                                                      offsets);
  }
}

// Loads one tile of A whose rows are positions. Its blocks of K are the current tap's channels.
template <class Tile, class Cluster, u32 Rank>
class PatchRowLoader {
  static_assert(Tile::kOrder == Major::K);

 public:
  static constexpr u32 kBoxPixels = Tile::kExtent / Cluster::kY;

  GPUMEM_DEVICE PatchRowLoader(const Im2colSource<Rank>& source, u32 first_row, u32 rows)
      : source_(source) {
    // A box past the last row is never stored, so it reads row 0: TMA is slower at filling zeros.
    const u32 row = first_row + Cluster::y() * kBoxPixels;
    position_ = Unravelled<Rank>::of(row < rows ? row : 0, source.positions);
  }

  // One thread calls it.
  GPUMEM_DEVICE void load(Tile& destination, Mbarrier& full, const WorkTile& /*tile*/,
                          u32 k_block) const {
    load_patches<Cluster>(destination.rows[Cluster::y() * kBoxPixels], source_, full, position_,
                          tap_, k_block * Tile::kBlockK);
  }

  // The last tap is followed by the first.
  GPUMEM_DEVICE void next_tap() { tap_.advance({.along = {1}, .laps = 0}, source_.window); }

 private:
  const Im2colSource<Rank>& source_;
  Unravelled<Rank> position_;
  Unravelled<Rank> tap_{};
};

// Loads one tile of A whose K is the positions, as in a weight gradient. Each panel is a block of
// one tap's channels, and the CTAs that share the tile each load a slice of every panel.
template <class Tile, class Cluster, u32 Rank>
class PatchColumnLoader {
  static_assert(Tile::kOrder == Major::MN);
  static constexpr u32 kPanels = Tile::kExtent / Tile::kBlockK;

 public:
  static constexpr u32 kBoxPixels = Tile::kBlockK / Cluster::kY;

  GPUMEM_DEVICE PatchColumnLoader(const Im2colSource<Rank>& source, u32 first_column, u32 k_block)
      : source_(source),
        position_(Unravelled<Rank>::of(k_block * Tile::kBlockK + Cluster::y() * kBoxPixels,
                                       source.positions)),
        step_(Unravelled<Rank>::of(Tile::kBlockK, source.positions)) {
#pragma unroll
    for (u32 panel = 0; panel < kPanels; ++panel) {
      // Past the last tap, the window starts again. Those panels' sums are not stored.
      const u32 block = first_column / Tile::kBlockK + panel;
      taps_[panel] = Unravelled<Rank>::of(block / source.channel_blocks, source.window);
      channels_[panel] = block % source.channel_blocks * Tile::kBlockK;
    }
  }

  // One thread calls it, for the current block.
  GPUMEM_DEVICE void load(Tile& destination, Mbarrier& full, const WorkTile& /*tile*/,
                          u32 /*k_block*/) const {
#pragma unroll
    for (u32 panel = 0; panel < kPanels; ++panel) {
      load_patches<Cluster>(destination.rows[panel * Tile::kBlockK + Cluster::y() * kBoxPixels],
                            source_, full, position_, taps_[panel], channels_[panel]);
    }
  }

  GPUMEM_DEVICE void next_block() { position_.advance(step_, source_.positions); }

 private:
  const Im2colSource<Rank>& source_;
  Unravelled<Rank> position_;
  Unravelled<Rank> step_;
  Unravelled<Rank> taps_[kPanels];
  u32 channels_[kPanels];
};

}  // namespace gpumem::kernels
