// Stores the chunks of a product with ragged rows, and leaves alone those of the next group.
#pragma once

#include "gemm/global_array.cuh"
#include "gpumem/bulk_group.cuh"
#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/store.cuh"
#include "gpumem/swizzle.cuh"
#include "gpumem/tile_store.cuh"
#include "gpumem/vector.cuh"
#include "gpumem/warp.cuh"
#include "gpumem/work_tile.cuh"
#include "ragged/ragged_scheduler.cuh"

namespace gpumem::kernels {

// Like a TmaChunkStore. Where a group ends within a chunk, the lanes copy its rows from staging.
template <Dtype Type, u32 Buffers>
class RaggedChunkStore : TmaChunkStore<Type, Buffers, 0> {
  using Whole = TmaChunkStore<Type, Buffers, 0>;

 public:
  using typename Whole::Chunk;
  using typename Whole::Staging;
  using Whole::drain;
  using Destination = GlobalArray;
  static constexpr bool kByTma = false;

  // The result's rows are a multiple of 16 bytes.
  GPUMEM_DEVICE RaggedChunkStore(const GlobalArray& result, u32 rows, u32 columns, Staging& staging)
      : Whole(*result.map, rows, columns, staging), result_(result), columns_(columns) {}

  GPUMEM_DEVICE void store(const Chunk& chunk, const WorkTile& tile, u32 row, u32 column) {
    store_to(result_, chunk, tile, row, column);
  }

  GPUMEM_DEVICE void store_to(const GlobalArray& result, const Chunk& chunk, const WorkTile& tile,
                              u32 row, u32 column) {
    row += tile.m;
    column += tile.n;
    if (row >= end_row_of(tile) || column >= columns_) return;

    const u8* staged = Whole::stage(chunk);
    if (row + Chunk::kRows <= end_row_of(tile)) [[likely]] {
      return Whole::send(*result.map, staged, tile, row, column);
    }
    copy_rows(result.strided, staged, row, end_row_of(tile), column);
    // The wait for a free staging buffer counts bulk groups, so this buffer needs an empty one.
    if (elect_one_sync()) cp_async_bulk_commit_group();
  }

 private:
  using Unit = Vector<u32, 4>;
  static constexpr u32 kUnitsPerRow = kSwizzleRowBytes / sizeof(Unit);

  // The loop is not unrolled, since the accumulators and held chunks leave few registers.
  GPUMEM_DEVICE void copy_rows(const StridedMatrices& result, const u8* staged, u32 first_row,
                               u32 end_row, u32 first_column) const {
    const u32 column = first_column + lane_index() % kUnitsPerRow * (sizeof(Unit) / size_of(Type));
    const u32 units = column < columns_ ? (end_row - first_row) * kUnitsPerRow : 0;
#pragma unroll 1
    for (u32 i = lane_index(); i < units; i += kWarpSize) {
      u8* place = result.at({}, first_row + i / kUnitsPerRow, u64{column} * size_of(Type));
      gpumem::store(reinterpret_cast<Unit*>(place),
                    *reinterpret_cast<const Unit*>(staged + Swizzle128B::apply(i * sizeof(Unit))));
    }
    __syncwarp();
  }

  const GlobalArray& result_;
  u32 columns_;
};

}  // namespace gpumem::kernels
