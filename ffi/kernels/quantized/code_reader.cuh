// Reads packed weights from a stage, in the order in which wgmma takes A from registers.
//
// The weights are not repacked for this. Each register of A needs two neighbours along K of one
// column, but which column stands for which row of A is free, as long as the result knows. Each 32
// columns make one warp's 16 rows in two slabs. A warpgroup takes both slabs, or just one of them.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/operand_tile.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/vector.cuh"
#include "gpumem/warp.cuh"

namespace gpumem::kernels {

inline constexpr u32 kBatchK = 32;

template <class Tile, u32 Bits, u32 Slabs>
class CodeReader {
  static constexpr bool kIsKMajor = Tile::kOrder == Major::K;
  static constexpr u32 kColumnsInWarp = 32;

 public:
  // A thread has two columns in each of its slabs.
  static constexpr u32 kOwnColumns = 2 * Slabs;
  // A thread's codes for one batch of K, by its own column and by each 8 of K. A word has two of
  // them, in the low bits of its halves.
  using Codes = u32[kOwnColumns][kBatchK / 8];

  // How many columns lie between the next quad of lanes and this one, between a thread's two rows
  // of a slab, and between the two slabs.
  static constexpr u32 kQuadStep = kIsKMajor ? 1 : 16 / Bits;
  static constexpr u32 kRowStep = kIsKMajor ? 8 : 1;
  static constexpr u32 kSlabStep = kQuadStep == 4 ? 2 : 16;

  // The place in the tile of the warp's first column.
  static GPUMEM_DEVICE u32 first_column() {
    const u32 warp = threadIdx.x / kWarpSize;
    if constexpr (Slabs == 2) return warp * kColumnsInWarp;
    return warp % kWarpsPerWarpgroup * kColumnsInWarp + warp / kWarpsPerWarpgroup * kSlabStep;
  }

  // That of the thread's column `own`, which is row `own % 2` of its slab `own / 2`.
  static GPUMEM_DEVICE u32 column(u32 own) {
    return first_column() + lane_index() / 4 * kQuadStep + own / 2 * kSlabStep + own % 2 * kRowStep;
  }

  // `k` is a multiple of `kBatchK`.
  static GPUMEM_DEVICE void read(Codes& codes, const Tile& tile, u32 k) {
    if constexpr (kIsKMajor) {
      read_along_k(codes, tile, k);
    } else {
      read_across_k(codes, tile, k);
    }
  }

 private:
  // A transposing ldmatrix gives a thread the same 16 bits from two neighbours along K. Those bits
  // are two or four columns, and a shift brings each down.
  static GPUMEM_DEVICE void read_across_k(Codes& codes, const Tile& tile, u32 k) {
    constexpr u32 kColumnsInLoad = kQuadStep < kOwnColumns ? kQuadStep : kOwnColumns;
    const u32 skipped = kColumnsInLoad < kQuadStep ? first_column() % kQuadStep : 0;
#pragma unroll
    for (u32 own = 0; own < kOwnColumns; own += kColumnsInLoad) {
      const u32 byte = (first_column() - skipped) * Bits / 8 + own * 8;
      const u32 offset = Tile::offset_of(lane_index(), byte) + k * Tile::kSwizzleBytes;
      u32 words[4];
      load_matrix_x4</*Transposed=*/true>(words, shared_address(&tile) + offset);
#pragma unroll
      for (u32 i = 0; i < 4 * kColumnsInLoad; ++i) {
        codes[own + i / 4][i % 4] = words[i % 4] >> ((skipped + i / 4) * Bits);
      }
    }
  }

  // The four lanes of a quad read the same bytes of a column, and each picks its two of every
  // eight.
  static GPUMEM_DEVICE void read_along_k(Codes& codes, const Tile& tile, u32 k) {
    const u32 in_quad = lane_index() % 4;
    const u32 picks = Bits == 4 ? in_quad * 0x101 + 0x400 : in_quad * 0x202 + 0x100;
#pragma unroll
    for (u32 i = 0; i < 4 * kOwnColumns; ++i) {
      // Eight of K take `Bits` bytes.
      const u32 byte = (k / 8 + i % 4) * Bits;
      const u8* eight_rows = tile.rows[first_column() + i / 4 * 8];
      const auto words = *reinterpret_cast<const Vector<u32, 4>*>(
          eight_rows + Tile::offset_of(lane_index() / 4, byte / 16 * 16));
      const u32 first = words[byte % 16 / 4];
      const u32 second = Bits == 4 ? first >> 4 : words[byte % 16 / 4 | 1];
      codes[i / 4][i % 4] = __byte_perm(first, second, picks);
    }
  }
};

}  // namespace gpumem::kernels
