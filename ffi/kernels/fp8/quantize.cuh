// Turns floats into fp8 values and float32 scales, reading them from memory once.
//
// A scale maps a block's largest finite magnitude to fp8's largest. NaN and infinity become NaN.
#pragma once

#include "addressing.cuh"
#include "gpumem/common.cuh"
#include "gpumem/detail/ptx_text.cuh"
#include "gpumem/half.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/store.cuh"
#include "gpumem/vector.cuh"
#include "gpumem/warp.cuh"

namespace gpumem::kernels {

// A piece is the elements that one thread moves at a time.
inline constexpr u32 kPiece = 8;

// A piece as loaded, still packed. With `Aligned`, every row is a whole number of pieces.
template <class Element, bool Aligned>
struct Piece {
  // Zeros stand for the elements from `extent` on.
  static GPUMEM_DEVICE Piece load(const Element* row, u64 first, u64 extent) {
    if constexpr (Aligned) {
      return first < extent ? *reinterpret_cast<const Piece*>(row + first) : Piece{};
    } else {
      Vector<Element, kPiece> elements{};
#pragma unroll
      for (u32 i = 0; i < kPiece; ++i) {
        if (first + i < extent) elements[i] = row[first + i];
      }
      return bit_cast<Piece>(elements);
    }
  }

  GPUMEM_DEVICE float operator[](u32 i) const {
    return static_cast<float>(bit_cast<Vector<Element, kPiece>>(bits)[i]);
  }

  Bits<kPiece * sizeof(Element)> bits;
};

// Infinity times 0 is NaN, which fmaxf passes over.
GPUMEM_DEVICE float larger_if_finite(float largest, float x) {
  return fmaxf(largest, fabsf(fmaf(x, 0, x)));
}

// Gives the maximum of each run of `Lanes` lanes.
template <u32 Lanes>
GPUMEM_DEVICE float largest_of_lanes(float value) {
#pragma unroll
  for (i32 distance = 1; distance < Lanes; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

// A kernel may call this only once. It takes a float of shared memory for each warp.
template <u32 Threads>
GPUMEM_DEVICE float largest_of_cta(float value) {
  constexpr u32 kWarps = Threads / kWarpSize;
  value = largest_of_lanes<kWarpSize>(value);
  if constexpr (kWarps == 1) return value;
  auto* of_warps = external_memory<float>();
  if (lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return largest_of_lanes<kWarps>(of_warps[lane_index() % kWarps]);
}

template <Dtype Type>
class Quantizer {
  static constexpr float kLargest = Type == Dtype::E4M3 ? 448 : 57344;
  // The inverse of a smaller scale could overflow.
  static constexpr float kSmallestScale = 0x1p-126F;

 public:
  GPUMEM_DEVICE explicit Quantizer(float largest)
      : scale_(largest < kSmallestScale ? 1 : fmaxf(largest * (1 / kLargest), kSmallestScale)),
        inverse_(__frcp_rn(scale_)) {}

  GPUMEM_DEVICE float scale() const { return scale_; }

  // Writes `value(i)` for a piece of a row, as far as `extent`.
  template <bool Aligned, class Value>
  GPUMEM_DEVICE void write(u8* row, u64 first, u64 extent, Value value) const {
    Vector<u16, kPiece / 2> pairs;
#pragma unroll
    for (u32 i = 0; i < kPiece; i += 2) {
      asm("cvt.rn.satfinite.%3x2.f32 %0, %2, %1;"
          : "=h"(pairs[i / 2])
          : "f"(divided(value(i))), "f"(divided(value(i + 1))),
            GPUMEM_TEXT(detail::name_of(u32{Type == Dtype::E5M2}, "e4m3", "e5m2")));
    }
    if constexpr (Aligned) {
      if (first < extent) store(reinterpret_cast<decltype(pairs)*>(row + first), pairs);
    } else {
#pragma unroll
      for (u32 i = 0; i < kPiece; ++i) {
        if (first + i < extent) row[first + i] = pairs[i / 2] >> i % 2 * 8;
      }
    }
  }

 private:
  // The second step rounds as a division would, and turns infinity into NaN.
  GPUMEM_DEVICE float divided(float x) const {
    const float quotient = x * inverse_;
    return fmaf(fmaf(-quotient, scale_, x), inverse_, quotient);
  }

  float scale_;
  float inverse_;
};

// What shares a scale. The largest magnitude of a whole matrix has to be found beforehand.
enum class Sharing : u8 { ROW_OF_TILE, TILE, MATRIX };

// A CTA takes 128 by 128 values, and a thread 8 by 8. With `Transposed`, the input is stored
// transposed, and each thread transposes its values back in registers.
template <class Element, Dtype Type, Sharing Shared, bool Transposed, bool Aligned>
struct QuantizeTiles {
  static constexpr u32 kTile = 128;
  static constexpr u32 kLanesPerRow = kTile / kPiece;
  static constexpr u32 kThreads = kLanesPerRow * kLanesPerRow;

  struct Shape {
    u64 rows;
    u64 columns;
    Divisor tiles_down;
    Divisor tiles_across;
  };

  static GPUMEM_DEVICE void run(const Element* x, u8* values, float* scales, const Shape& shape) {
    run(x, nullptr, values, scales, shape);
  }

  static GPUMEM_DEVICE void run(const Element* x, const float* largest_of_matrices, u8* values,
                                float* scales, const Shape& shape) {
    const auto [strip, across] = shape.tiles_across.divide(blockIdx.x);
    const auto [matrix, down] = shape.tiles_down.divide(strip);
    const u64 row = down * kTile + threadIdx.x / kLanesPerRow * kPiece;
    const u64 column = across * kTile + threadIdx.x % kLanesPerRow * kPiece;

    x += matrix * shape.rows * shape.columns;
    Piece<Element, Aligned> pieces[kPiece];
    if constexpr (Transposed) {
      load(pieces, x, column, shape.columns, row, shape.rows);
    } else {
      load(pieces, x, row, shape.rows, column, shape.columns);
    }
    const auto at = [&](u32 i, u32 j) { return Transposed ? pieces[j][i] : pieces[i][j]; };
    const auto largest_of_row = [&](u32 i, float largest) {
#pragma unroll
      for (u32 j = 0; j < kPiece; ++j) largest = larger_if_finite(largest, at(i, j));
      return largest;
    };

    float largest = 0;
    if constexpr (Shared == Sharing::TILE) {
#pragma unroll
      for (u32 i = 0; i < kPiece; ++i) largest = largest_of_row(i, largest);
      largest = largest_of_cta<kThreads>(largest);
    } else if constexpr (Shared == Sharing::MATRIX) {
      largest = largest_of_matrices[matrix];
    }
    Quantizer<Type> quantizer(largest);
    if (threadIdx.x == 0 && Shared == Sharing::TILE) scales[blockIdx.x] = quantizer.scale();
    if (Shared == Sharing::MATRIX && row + column == 0) scales[matrix] = quantizer.scale();

#pragma unroll
    for (u32 i = 0; i < kPiece; ++i) {
      const u64 line = matrix * shape.rows + row + i;
      const bool inside = row + i < shape.rows;
      if constexpr (Shared == Sharing::ROW_OF_TILE) {
        quantizer = Quantizer<Type>(largest_of_lanes<kLanesPerRow>(largest_of_row(i, 0)));
        if (inside && threadIdx.x % kLanesPerRow == 0) {
          scales[line * shape.tiles_across.value + across] = quantizer.scale();
        }
      }
      quantizer.template write<Aligned>(values + line * shape.columns, column,
                                        inside ? shape.columns : 0,
                                        [&](u32 j) { return at(i, j); });
    }
  }

 private:
  // Rows and columns here are those of the matrix as it lies in memory.
  static GPUMEM_DEVICE void load(Piece<Element, Aligned> (&pieces)[kPiece], const Element* x,
                                 u64 line, u64 lines, u64 first, u64 extent) {
#pragma unroll
    for (u32 i = 0; i < kPiece; ++i, ++line) {
      pieces[i] =
          Piece<Element, Aligned>::load(x + line * extent, first, line < lines ? extent : 0);
    }
  }
};

// A CTA reads a whole row twice: for its largest magnitude, then from the cache to quantize it.
template <class Element, Dtype Type, bool Aligned, u32 Threads>
struct QuantizeRows {
  static constexpr u32 kThreads = Threads;

  struct Shape {
    u64 columns;
  };

  static GPUMEM_DEVICE void run(const Element* x, u8* values, float* scales, const Shape& shape) {
    x += blockIdx.x * shape.columns;
    values += blockIdx.x * shape.columns;
    float largest = 0;
    for_each_piece(x, shape.columns, [&](const Piece<Element, Aligned>& piece, u64 /*first*/) {
#pragma unroll
      for (u32 i = 0; i < kPiece; ++i) largest = larger_if_finite(largest, piece[i]);
    });
    const Quantizer<Type> quantizer(largest_of_cta<Threads>(largest));
    if (threadIdx.x == 0) scales[blockIdx.x] = quantizer.scale();
    for_each_piece(x, shape.columns, [&](const Piece<Element, Aligned>& piece, u64 first) {
      quantizer.template write<Aligned>(values, first, shape.columns,
                                        [&](u32 i) { return piece[i]; });
    });
  }

 private:
  static GPUMEM_DEVICE void for_each_piece(const Element* row, u64 columns, auto visit) {
    constexpr u32 kLoadsInFlight = 4;
    constexpr u64 kStep = u64{Threads} * kPiece;
#pragma unroll 1
    for (u64 first = u64{threadIdx.x} * kPiece; first < columns; first += kLoadsInFlight * kStep) {
      Piece<Element, Aligned> pieces[kLoadsInFlight];
#pragma unroll
      for (u32 i = 0; i < kLoadsInFlight; ++i) {
        pieces[i] = Piece<Element, Aligned>::load(row, first + i * kStep, columns);
      }
#pragma unroll
      for (u32 i = 0; i < kLoadsInFlight; ++i) visit(pieces[i], first + i * kStep);
    }
  }
};

}  // namespace gpumem::kernels
