// Transposes a stack of strided matrices through shared memory, one tile per CTA.
//
// Both sides move the widest vectors that their rows allow. The tile lands by async_copy, swizzled
// so that reading down its columns spreads over the banks.
#pragma once

#include "addressing.cuh"
#include "gpumem/async_copy.cuh"
#include "gpumem/common.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/store.cuh"
#include "gpumem/swizzle.cuh"
#include "gpumem/vector.cuh"

namespace gpumem::kernels {

// Rows and columns are the source's. `LoadWidth` divides its columns, and `StoreWidth` its rows.
template <class T, u32 Side, u32 LoadWidth, u32 StoreWidth, u32 BatchRank, u32 Threads>
class Transpose {
  static GPUMEM_CONSTEXPR u32 log2(u32 value) { return value > 1 ? 1 + log2(value / 2) : 0; }

  static constexpr u32 kBankRowBytes = 128;
  static constexpr AsyncCopyOptions kWholeLines{.l2_prefetch = 128};
  // Shared memory is read in whole words, which hold this many columns.
  static constexpr u32 kWordWidth = ceil_div(sizeof(u32), sizeof(T));
  static constexpr u32 kGranule = LoadWidth > kWordWidth ? LoadWidth : kWordWidth;
  // Neighbouring lanes read rows that are StoreWidth apart, so those rows get different banks.
  using Banks = Swizzle<log2(kBankRowBytes / sizeof(T) / kGranule), log2(kGranule),
                        log2(Side* StoreWidth / kGranule)>;
  static_assert(Side * sizeof(T) >= kBankRowBytes, "a tile's row spans all the banks");

 public:
  static constexpr u32 kThreads = Threads;

  struct Shape {
    u64 rows;
    u64 columns;
    u64 source_stride;
    u64 destination_stride;
    Divisor tile_rows;
    Divisor tile_columns;
    Strided<BatchRank> source_batch;
    Strided<BatchRank> destination_batch;
  };

  static GPUMEM_DEVICE void run(const T* source, T* destination, const Shape& shape) {
    // Neighbouring CTAs write neighbouring bytes, so that lines which they share leave L2 whole.
    const auto [stripe, tile_row] = shape.tile_rows.divide(blockIdx.x);
    const auto [matrix, tile_column] = shape.tile_columns.divide(stripe);
    const u64 row = tile_row * Side;
    const u64 column = tile_column * Side;

    const Tile tile{.elements = external_memory<T>(),
                    .rows = static_cast<u32>(min(shape.rows - row, u64{Side})),
                    .columns = static_cast<u32>(min(shape.columns - column, u64{Side}))};
    source += shape.source_batch.offset(matrix) + row * shape.source_stride + column;
    destination += shape.destination_batch.offset(matrix) + column * shape.destination_stride + row;
    fetch(tile, source, shape.source_stride);
    __syncthreads();
    store_transposed(tile, destination, shape.destination_stride);
  }

 private:
  struct Tile {
    template <u32 Width>
    GPUMEM_DEVICE Vector<T, Width>& at(u32 row, u32 column) const {
      return *reinterpret_cast<Vector<T, Width>*>(elements + Banks::apply(row * Side + column));
    }

    T* elements;
    u32 rows;
    u32 columns;
  };

  static GPUMEM_DEVICE void fetch(const Tile& tile, const T* __restrict__ source, u64 stride) {
    using Piece = Vector<T, LoadWidth>;
    constexpr u32 kPerRow = Side / LoadWidth;
    static_assert(Threads % kPerRow == 0 && Side * kPerRow % Threads == 0);
    const u32 column = threadIdx.x % kPerRow * LoadWidth;
    if (column >= tile.columns) return;
#pragma unroll 8
    for (u32 first = 0; first < Side; first += Threads / kPerRow) {
      const u32 row = first + threadIdx.x / kPerRow;
      // Rows are clamped, not skipped: a branch round each load would make them wait in turn.
      const T* from = source + min(row, tile.rows - 1) * stride + column;
      Piece& to = tile.template at<LoadWidth>(row, column);
      if constexpr (sizeof(Piece) >= sizeof(u32)) {
        if (row < tile.rows) async_copy<sizeof(Piece), kWholeLines>(&to, from);
      } else {
        to = *reinterpret_cast<const Piece*>(from);
      }
    }
    async_copy_wait_all();
  }

  // A thread turns StoreWidth words, one above the other, into kWordWidth vectors of the result.
  static GPUMEM_DEVICE void store_transposed(const Tile& tile, T* destination, u64 stride) {
    constexpr u32 kPerColumn = Side / StoreWidth;
    constexpr u32 kColumnsAtOnce = Threads / kPerColumn * kWordWidth;
    static_assert(Threads % kPerColumn == 0);
    const u32 row = threadIdx.x % kPerColumn * StoreWidth;
    if (row >= tile.rows) return;
#pragma unroll 2
    for (u32 column = threadIdx.x / kPerColumn * kWordWidth; column < tile.columns;
         column += kColumnsAtOnce) {
      Vector<T, kWordWidth> words[StoreWidth];
#pragma unroll
      for (u32 i = 0; i < StoreWidth; ++i) words[i] = tile.template at<kWordWidth>(row + i, column);
#pragma unroll
      for (u32 j = 0; j < kWordWidth; ++j) {
        Vector<T, StoreWidth> piece;
#pragma unroll
        for (u32 i = 0; i < StoreWidth; ++i) piece[i] = words[i][j];
        T* to = destination + (column + j) * stride + row;
        if (column + j < tile.columns) store(reinterpret_cast<decltype(piece)*>(to), piece);
      }
    }
  }
};

}  // namespace gpumem::kernels
