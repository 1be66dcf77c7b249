// Runs a formula of elementwise steps and sums, such as a norm or its gradient, in one pass over
// memory.
//
// `Config::kLanes` threads hold a row in registers, each `kPieces` pieces of it. They go over it
// once for each level of sums, and once more for the results, while the next row is on its way.
//
// `Config::Function` is generated. It takes two neighbouring elements of each operand, and then the
// row's sums. It gives the terms of those sums, and then the results, all as floats. Every pass
// calls the same function, so that a value is rounded alike in each, and the compiler drops what a
// pass does not use.
#pragma once

#include "gemm/scalar_math.cuh"
#include "gpumem/common.cuh"
#include "gpumem/reduce.cuh"
#include "gpumem/vector.cuh"
#include "gpumem/warp.cuh"
#include "rows/piece.cuh"

namespace gpumem::kernels::rows {

template <class Config>
class RowKernel {
  static constexpr u32 kOperands = Config::kOperands;
  static constexpr u32 kSums = Config::kSums;
  static constexpr u32 kResults = Config::kResults;
  static constexpr u32 kColumnSums = Config::kColumnSums;  // They are the last of the results.
  static constexpr u32 kLanes = Config::kLanes;
  static constexpr u32 kPieces = Config::kPieces;
  static constexpr u32 kColumns = Config::kColumns;
  static constexpr u32 kRowsAtOnce = Config::kThreads / kLanes;
  static_assert(kColumns % kPieceWidth == 0 && kLanes * kPieces * kPieceWidth >= kColumns &&
                    Config::kThreads % kLanes == 0 && Config::kThreads % kWarpSize == 0,
                "the host would launch this kernel with the wrong sizes");

  // This thread's part of the operands that vary from row to row.
  struct Row {
    Piece operands[kOperands][kPieces];
  };
  // What the function gives for one piece.
  struct Values {
    Floats terms[kSums];
    Floats results[kResults];
  };

 public:
  struct Arrays {
    const void* operands[kOperands];
    // The last holds each CTA's part of the column sums, if there are any, for XLA to add.
    void* results[kResults - kColumnSums + (kColumnSums > 0 ? 1 : 0)];
  };

  static GPUMEM_DEVICE void run(const Arrays& arrays, u32 rows) {
    const u32 stride = gridDim.x * kRowsAtOnce;
    const u32 own = threadIdx.x / kLanes;
    Floats column_sums[kResults][kPieces] = {};
    // Threads without a row take the last one again, since the CTA shuffles and waits together.
    Row next = fetch(arrays, min(blockIdx.x * kRowsAtOnce + own, rows - 1));
#pragma unroll 1
    for (u32 first = blockIdx.x * kRowsAtOnce, turn = 0; first < rows; first += stride, turn ^= 1) {
      const Row row = next;
      if (first + stride < rows) next = fetch(arrays, min(first + stride + own, rows - 1));
      float sums[kSums] = {};
#pragma unroll
      for (u32 level = 0; level < Config::kLevels; ++level) add_up(arrays, row, level, turn, sums);
      if (first + own < rows) finish(arrays, row, sums, first + own, column_sums);
    }
    write_column_sums(arrays, column_sums);
  }

 private:
  // Neighbouring lanes have neighbouring pieces.
  static GPUMEM_DEVICE u32 column_of(u32 piece) {
    return (piece * kLanes + threadIdx.x % kLanes) * kPieceWidth;
  }

  static GPUMEM_DEVICE bool exists(u32 piece) {
    return (piece + 1) * kLanes * kPieceWidth <= kColumns || column_of(piece) < kColumns;
  }

  // A CTA with just one row would otherwise wait for memory twice, before its sums and after them.
  static GPUMEM_DEVICE bool is_held(Form form) {
    return form.role == Role::MATRIX || (form.role == Role::PER_COLUMN && Config::kHoldsColumns);
  }

  static GPUMEM_DEVICE Row fetch(const Arrays& arrays, u32 number) {
    Row row{};
#pragma unroll
    for (u32 i = 0; i < kOperands; ++i) {
      const Form form = Config::operand(i);
      if (form.role == Role::PER_ROW) row.operands[i][0] = spread(form, arrays.operands[i], number);
      if (!is_held(form)) continue;
#pragma unroll
      for (u32 piece = 0; piece < kPieces; ++piece) {
        const u64 place =
            (form.role == Role::MATRIX ? u64{number} * kColumns : 0) + column_of(piece);
        if (exists(piece)) row.operands[i][piece] = stream_in(form, arrays.operands[i], place);
      }
    }
    return row;
  }

  // What is the same for every row stays in L1, since the registers are better spent on rows.
  static GPUMEM_DEVICE Piece operand(const Arrays& arrays, const Row& row, u32 i, u32 piece) {
    const Form form = Config::operand(i);
    if (is_held(form)) return row.operands[i][piece];
    if (form.role == Role::SCALAR) return spread(form, arrays.operands[i], 0);
    if (form.role == Role::PER_COLUMN) return read(form, arrays.operands[i], column_of(piece));
    return row.operands[i][0];
  }

  static GPUMEM_DEVICE Values apply(const Arrays& arrays, const Row& row,
                                    const float (&sums)[kSums], u32 piece) {
    u32 bits[kPieceWidth / 2][kOperands + kSums][2];
#pragma unroll
    for (u32 i = 0; i < kOperands + kSums; ++i) {
      const Piece elements = i < kOperands ? operand(arrays, row, i, piece) : Piece{};
#pragma unroll
      for (u32 j = 0; j < kPieceWidth; ++j) {
        bits[j / 2][i][j % 2] = i < kOperands ? bits_of(Config::operand(i), elements, j)
                                              : __float_as_uint(sums[i - kOperands]);
      }
    }
    Values values;
#pragma unroll
    for (u32 pair = 0; pair < kPieceWidth / 2; ++pair) {
      u32 words[2 * (kSums + kResults)];
      Config::Function::apply(nullptr, bits[pair], words);
#pragma unroll
      for (u32 i = 0; i < 2 * (kSums + kResults); ++i) {
        Floats& floats = i / 2 < kSums ? values.terms[i / 2] : values.results[i / 2 - kSums];
        floats[2 * pair + i % 2] = __uint_as_float(words[i]);
      }
    }
    return values;
  }

  // Finds the row's sums of one level, whose terms need only those of earlier levels.
  static GPUMEM_DEVICE void add_up(const Arrays& arrays, const Row& row, u32 level, u32 turn,
                                   float (&sums)[kSums]) {
    float parts[kSums] = {};
#pragma unroll
    for (u32 piece = 0; piece < kPieces; ++piece) {
      if (!exists(piece)) continue;
      const Values values = apply(arrays, row, sums, piece);
#pragma unroll
      for (u32 i = 0; i < kSums; ++i) parts[i] += total(values.terms[i]);
    }
    constexpr u32 kLanesInWarp = kLanes < kWarpSize ? kLanes : kWarpSize;
#pragma unroll
    for (u32 i = 0; i < kSums; ++i) {
      if (Config::level(i) == level) sums[i] = warp_reduce<kLanesInWarp>(parts[i], Sum{});
    }
    if constexpr (kLanes > kWarpSize) add_across_warps(level, turn, sums);
  }

  // Rows take turns with two sets of slots. One is written again only after the barriers of the
  // row between, which every warp reaches after it has read.
  static GPUMEM_DEVICE void add_across_warps(u32 level, u32 turn, float (&sums)[kSums]) {
    constexpr u32 kWarps = ceil_div(kLanes, kWarpSize);
    // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): shared memory is never initialised.
    __shared__ float slots[2][kSums][kRowsAtOnce][kWarps];
    const u32 own = threadIdx.x / kLanes;
#pragma unroll
    for (u32 i = 0; i < kSums; ++i) {
      if (Config::level(i) != level || lane_index() != 0) continue;
      slots[turn][i][own][threadIdx.x % kLanes / kWarpSize] = sums[i];
    }
    __syncthreads();
#pragma unroll
    for (u32 i = 0; i < kSums; ++i) {
      if (Config::level(i) != level) continue;
      sums[i] = 0;
#pragma unroll
      for (const float part : slots[turn][i][own]) sums[i] += part;
    }
  }

  static GPUMEM_DEVICE void finish(const Arrays& arrays, const Row& row, const float (&sums)[kSums],
                                   u32 number, Floats (&column_sums)[kResults][kPieces]) {
#pragma unroll
    for (u32 piece = 0; piece < kPieces; ++piece) {
      if (!exists(piece)) continue;
      const Values values = apply(arrays, row, sums, piece);
#pragma unroll
      for (u32 i = 0; i < kResults; ++i) {
        const Form form = Config::result(i);
        const Floats& result = values.results[i];
        if (form.role == Role::MATRIX) {
          write(form, arrays.results[i], u64{number} * kColumns + column_of(piece), result);
        } else if (form.role == Role::PER_COLUMN) {
          add_to(column_sums[i][piece], result);
        } else if (piece == 0 && column_of(0) == 0) {
          static_cast<float*>(arrays.results[i])[number] = result[0];
        }
      }
    }
  }

  // The threads of the CTA's first row add those of the others, in order.
  static GPUMEM_DEVICE void write_column_sums(const Arrays& arrays,
                                              Floats (&column_sums)[kResults][kPieces]) {
    // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): shared memory is never initialised.
    __shared__ Floats parts[kRowsAtOnce > 1 ? Config::kThreads : 1];
#pragma unroll
    for (u32 i = 0; i != kColumnSums; ++i) {
#pragma unroll
      for (u32 piece = 0; piece < kPieces; ++piece) {
        Floats sum = column_sums[kResults - kColumnSums + i][piece];
        if constexpr (kRowsAtOnce > 1) {
          __syncthreads();  // The last piece's parts have been read.
          parts[threadIdx.x] = sum;
          __syncthreads();
        }
        if (threadIdx.x >= kLanes || !exists(piece)) continue;
        for (u32 j = 1; j < kRowsAtOnce; ++j) add_to(sum, parts[j * kLanes + threadIdx.x]);
        const u32 place = (blockIdx.x * kColumnSums + i) * kColumns + column_of(piece);
        write_as(arrays.results[kResults - kColumnSums], place, sum);
      }
    }
  }
};

}  // namespace gpumem::kernels::rows
