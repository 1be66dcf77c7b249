// Stores a ragged product's chunks, and leaves alone the rows of the next group.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/store.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/vector.cuh"
#include "gpumem/warp.cuh"
#include "gpumem/work_tile.cuh"
#include "ragged_scheduler.cuh"

namespace gpumem::kernels {

// One array, whose rows are a multiple of 16 bytes.
struct RaggedResult {
  const TensorMap& map;
  StridedMatrices strided;
};

// A chunk that a group's end cuts goes straight from registers; the rest, through `Whole`.
template <class Whole>
class RaggedStore {
 public:
  using Chunk = typename Whole::Chunk;

  GPUMEM_DEVICE RaggedStore(const RaggedResult& result, u32 rows, u32 columns,
                            typename Whole::Staging& staging)
      : whole_(result.map, rows, columns, staging), strided_(result.strided), columns_(columns) {}

  GPUMEM_DEVICE void store(const Chunk& chunk, const WorkTile& tile, u32 row, u32 column) {
    if (tile.m + row + Chunk::kRows <= end_row_of(tile)) {
      whole_.store(chunk, tile, row, column);
    } else if (tile.m + row < end_row_of(tile)) {
      store_fragments(chunk, tile, tile.m + row, tile.n + column);
    }
  }

  // The `Warps` warps from 0 on all call it.
  template <u32 TileM, u32 TileN, u32 Warps>
  GPUMEM_DEVICE void store_zeros(const WorkTile& tile) const {
    constexpr u32 kWidth = 16 / kElementBytes;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < TileM * TileN / kWidth; i += Warps * kWarpSize) {
      const u32 row = tile.m + i / (TileN / kWidth);
      const u32 column = tile.n + i % (TileN / kWidth) * kWidth;
      if (row < end_row_of(tile) && column < columns_) put(tile, row, column, Vector<u32, 4>{});
    }
  }

  GPUMEM_DEVICE void drain() { whole_.drain(); }

 private:
  static constexpr u32 kElementBytes = Chunk::kBytes / (Chunk::kRows * Chunk::kColumns);
  static constexpr u32 kWordsPerPair = kElementBytes / 2;

  GPUMEM_DEVICE void store_fragments(const Chunk& chunk, const WorkTile& tile, u32 first_row,
                                     u32 first_column) const {
#pragma unroll
    for (u32 pair = 0; pair < Chunk::kValuesPerLane / 2; ++pair) {
      const u32 row = first_row + pair % 2 * 8 + lane_index() / 4;
      const u32 column = first_column + pair / 2 * 8 + lane_index() % 4 * 2;
      Vector<u32, kWordsPerPair> words;
#pragma unroll
      for (u32 i = 0; i < kWordsPerPair; ++i) words[i] = chunk.words[pair * kWordsPerPair + i];
      if (row < end_row_of(tile) && column < columns_) put(tile, row, column, words);
    }
  }

  template <class Words>
  GPUMEM_DEVICE void put(const WorkTile& tile, u32 row, u32 column, const Words& words) const {
    u8* place = strided_.at(tile, row, u64{column} * kElementBytes);
    gpumem::store(reinterpret_cast<Words*>(place), words);
  }

  Whole whole_;
  StridedMatrices strided_;
  u32 columns_;
};

}  // namespace gpumem::kernels
