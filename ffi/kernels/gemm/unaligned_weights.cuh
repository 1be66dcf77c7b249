// Operands for the mma.sync kernel whose B is N-major, with 16-bit rows of any length.
//
// Each row of a tile is fetched from the 16-byte boundary before it, so it lands shifted by up to
// seven elements, and is read one element at a time. That keeps up with memory but not with the
// tensor cores, so it beats a padded copy only where few rows use each weight.
#pragma once

#include "gemm/mma_sync_operands.cuh"
#include "gpumem/async_copy.cuh"
#include "gpumem/common.cuh"
#include "gpumem/mma_sync.cuh"
#include "gpumem/warp.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

template <Dtype Type, u32 Columns>
struct ShiftedRows {
  static_assert(size_of(Type) == 2);
  static constexpr Dtype kType = Type;
  static constexpr u32 kBlockK = 64;
  static constexpr u32 kUnitBytes = 16;
  static constexpr u32 kUnits = 2 * Columns / kUnitBytes;

  // The spare unit holds what the shift pushes out. It also spreads a fragment over all the banks.
  alignas(kUnitBytes) u8 rows[kBlockK][(kUnits + 1) * kUnitBytes];
};

template <class Tile, u32 Threads, CacheEviction Eviction>
class ShiftedRowLoader {
  static constexpr u32 kUnitBytes = Tile::kUnitBytes;
  static constexpr u32 kRowStep = Threads / Tile::kUnits;
  static_assert(Threads % Tile::kUnits == 0 && Tile::kBlockK % kRowStep == 0);

 public:
  // The tile starts at (`k`, `tile.n`) of a matrix of `shape.k` by `shape.n`.
  GPUMEM_DEVICE ShiftedRowLoader(const StridedMatrices& source, const WorkTile& tile, u32 k,
                                 const GemmShape& shape)
      : next_(source.at(tile, k, u64{tile.n} * 2)),
        stride_(source.row_stride),
        row_bytes_(2 * min(shape.n - tile.n, Tile::kUnits * 8)),
        k_left_(shape.k - k) {}

  // Starts the copies, and leaves it to the caller to commit them.
  GPUMEM_DEVICE void load_next(Tile& destination) {
#pragma unroll
    for (u32 first = 0; first < Tile::kBlockK; first += kRowStep) {
      copy(destination, first + threadIdx.x / Tile::kUnits, threadIdx.x % Tile::kUnits);
    }
    for (u32 row = threadIdx.x; row < Tile::kBlockK; row += Threads) {
      copy(destination, row, Tile::kUnits);
    }
    next_ += Tile::kBlockK * stride_;
    k_left_ -= Tile::kBlockK;
  }

  // Reads the 16 columns from `first` on, at K step `step`.
  GPUMEM_DEVICE void read(MmaFragment<Operand::B>& fragment, const Tile& tile, u32 first,
                          u32 step) const {
    const auto element = [&](u32 word, u32 half) -> u32 {
      // Eight rows are a whole number of units, so the shifts repeat, in every block.
      const u32 row = lane_index() % 4 * 2 + half;
      const u32 column = first + word / 2 * 8 + lane_index() / 4;
      const u8* own = tile.rows[step * 16 + word % 2 * 8 + row] + shift_of(row);
      return reinterpret_cast<const u16*>(own)[column];
    };
#pragma unroll
    for (u32 i = 0; i < 4; ++i) fragment.words[i] = element(i, 0) | element(i, 1) << 16;
  }

 private:
  GPUMEM_DEVICE u32 shift_of(u32 row) const {
    return (first_shift_ + row * static_cast<u32>(stride_)) % kUnitBytes;
  }

  // Nothing past a row's end is read, since after the last row the array ends too.
  GPUMEM_DEVICE void copy(Tile& destination, u32 row, u32 unit) const {
    constexpr AsyncCopyOptions kOptions{.l2_prefetch = 128, .eviction_policy = Eviction};
    const u32 shift = shift_of(row);
    const u32 byte = unit * kUnitBytes;
    const u32 end = row < k_left_ ? shift + row_bytes_ : 0;
    async_copy<kUnitBytes, kOptions>(destination.rows[row] + byte,
                                     next_ + row * stride_ - shift + byte,
                                     min(max(end, byte) - byte, kUnitBytes));
  }

  const u8* next_;
  u64 stride_;
  u32 row_bytes_;  // Of those within the tile.
  u32 k_left_;
  u32 first_shift_ = reinterpret_cast<u64>(next_) % kUnitBytes;
};

template <class Config>
struct UnalignedWeights : DenseMmaSyncOperands<Config> {
  using Dense = DenseMmaSyncOperands<Config>;
  using TileB = ShiftedRows<Config::kOperandType, Config::kTileN>;
  using Stage = OperandStage<typename Dense::TileA, TileB>;
  using LoaderB = ShiftedRowLoader<TileB, Config::kThreads, Config::kEvictionB>;
  static_assert(Config::kOrderB == Major::MN);

  static GPUMEM_DEVICE LoaderB loader_b(const StridedMatrices& b, const GemmShape& shape,
                                        const Dense::Tile& tile) {
    return {b, tile, tile.range.first * TileB::kBlockK, shape};
  }
};

}  // namespace gpumem::kernels
