// Synchronous copies between a swizzled shared tile and any row-major memory (sm_80).
//
// They convert nothing and include no barrier, and only copy_clipped checks bounds.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/swizzle.cuh"
#include "gpumem/vector.cuh"

namespace gpumem {

enum class AddressSpace : u8 { GENERIC, SHARED };

// P by Q threads. Thread t is at (t / StrideP % P, t / StrideQ % Q).
template <u32 P, u32 Q, u32 StrideP, u32 StrideQ>
struct ThreadLayout {
  static_assert((StrideQ == 1 && StrideP == Q) || (StrideP == 1 && StrideQ == P),
                "a thread layout is row-major or column-major");
  static constexpr u32 kRows = P;
  static constexpr u32 kColumns = Q;
  static constexpr u32 kSize = P * Q;

  static GPUMEM_CONSTEXPR u32 row(u32 thread) { return thread / StrideP % P; }
  static GPUMEM_CONSTEXPR u32 column(u32 thread) { return thread / StrideQ % Q; }
};

template <u32 P, u32 Q>
using RowMajorThreads = ThreadLayout<P, Q, Q, 1>;
template <u32 P, u32 Q>
using ColumnMajorThreads = ThreadLayout<P, Q, 1, P>;

// Element (r, c) is at TileSwizzle::apply(r * Columns + c). The swizzle counts elements: TMA's
// 128-byte mode is Swizzle<3, 3, 3> for 16-bit ones.
template <class T, u32 Rows, u32 Columns, class TileSwizzle = NoSwizzle>
struct alignas(TileSwizzle::kPeriod * sizeof(T) < 128 ? 128 : TileSwizzle::kPeriod * sizeof(T))
    SharedTile {
  static_assert(Rows * Columns % TileSwizzle::kSpan == 0, "the swizzle would leave the tile");
  T elements[Rows * Columns];
};

namespace detail {

// The layout is repeated over the tile: the thread at (p, q) owns vectors (p + iP, q + jQ).
template <class Threads, u32 Width, class CopierSwizzle, u32 NumThreads>
struct TileWalk {
  static_assert(NumThreads >= Threads::kSize, "the layout has more threads than num_threads");
  static_assert(CopierSwizzle::kBits == 0 || Width <= 1U << CopierSwizzle::kBase,
                "the swizzle would split a vector");

  // Calls move(shared offset, row, column) for each vector of this thread. Only `UnrolledRows` of
  // its rows are unrolled.
  template <u32 UnrolledRows = 1024, class T, u32 Rows, u32 Columns, class TileSwizzle, class Move>
  static GPUMEM_DEVICE void run(const SharedTile<T, Rows, Columns, TileSwizzle>& /*tile*/,
                                u32 thread, Move move) {
    static_assert(TileSwizzle::kBits == CopierSwizzle::kBits &&
                      TileSwizzle::kBase == CopierSwizzle::kBase &&
                      TileSwizzle::kShift == CopierSwizzle::kShift,
                  "the copier's swizzle differs from the tile's");
    static_assert(Rows % Threads::kRows == 0 && Columns % (Threads::kColumns * Width) == 0,
                  "the thread layout and vector width must divide the tile");
    if (NumThreads > Threads::kSize && thread >= Threads::kSize) return;
#pragma unroll UnrolledRows
    for (u32 i = 0; i < Rows; i += Threads::kRows) {
#pragma unroll
      for (u32 j = 0; j < Columns; j += Threads::kColumns * Width) {
        const u32 row = i + Threads::row(thread);
        const u32 column = j + Threads::column(thread) * Width;
        move(CopierSwizzle::apply(row * Columns + column), row, column);
      }
    }
  }
};

template <u32 Width, class T>
GPUMEM_DEVICE void copy_vector(T* destination, const T* source) {
  *reinterpret_cast<Vector<T, Width>*>(destination) =
      *reinterpret_cast<const Vector<T, Width>*>(source);
}

}  // namespace detail

// Moves `Width` elements at a time, so the generic rows are aligned to that. Threads past the
// layout's size idle, provided that `NumThreads` counts them. `row_stride` is in elements.
template <class Threads, u32 Width, class CopierSwizzle = NoSwizzle,
          u32 NumThreads = Threads::kSize>
struct SharedToGenericTileCopier {
  static constexpr AddressSpace src_address_space = AddressSpace::SHARED;
  static constexpr AddressSpace dst_address_space = AddressSpace::GENERIC;

  template <class T, u32 Rows, u32 Columns, class TileSwizzle>
  static GPUMEM_DEVICE void copy(T* destination, u64 row_stride,
                                 const SharedTile<T, Rows, Columns, TileSwizzle>& source,
                                 u32 thread = threadIdx.x) {
    detail::TileWalk<Threads, Width, CopierSwizzle, NumThreads>::run(
        source, thread, [&](u32 shared, u32 row, u32 column) {
          detail::copy_vector<Width>(destination + row * row_stride + column,
                                     source.elements + shared);
        });
  }

  // Copies only what lies within `rows` and `columns`, the latter a multiple of `Width`.
  template <class T, u32 Rows, u32 Columns, class TileSwizzle>
  static GPUMEM_DEVICE void copy_clipped(T* destination, u64 row_stride,
                                         const SharedTile<T, Rows, Columns, TileSwizzle>& source,
                                         u32 rows, u32 columns, u32 thread = threadIdx.x) {
    // With all its rows unrolled, a thread's addresses would not fit beside an accumulator.
    detail::TileWalk<Threads, Width, CopierSwizzle, NumThreads>::template run<4>(
        source, thread, [&](u32 shared, u32 row, u32 column) {
          if (row >= rows || column >= columns) return;
          detail::copy_vector<Width>(destination + row * row_stride + column,
                                     source.elements + shared);
        });
  }
};

// The opposite direction.
template <class Threads, u32 Width, class CopierSwizzle = NoSwizzle,
          u32 NumThreads = Threads::kSize>
struct GenericToSharedTileCopier {
  static constexpr AddressSpace src_address_space = AddressSpace::GENERIC;
  static constexpr AddressSpace dst_address_space = AddressSpace::SHARED;

  template <class T, u32 Rows, u32 Columns, class TileSwizzle>
  static GPUMEM_DEVICE void copy(SharedTile<T, Rows, Columns, TileSwizzle>& destination,
                                 const T* source, u64 row_stride, u32 thread = threadIdx.x) {
    detail::TileWalk<Threads, Width, CopierSwizzle, NumThreads>::run(
        destination, thread, [&](u32 shared, u32 row, u32 column) {
          detail::copy_vector<Width>(destination.elements + shared,
                                     source + row * row_stride + column);
        });
  }
};

}  // namespace gpumem
