// Synchronous copies between a swizzled shared tile and any row-major memory (sm_80).
//
// They convert nothing and include no barrier, and only copy_clipped checks bounds.
#pragma once

#include "gpumem/address_space.cuh"
#include "gpumem/common.cuh"
#include "gpumem/load.cuh"
#include "gpumem/store.cuh"
#include "gpumem/swizzle.cuh"
#include "gpumem/vector.cuh"

namespace gpumem {

// P by Q threads, of which the one at (p, q) is thread p * StrideP + q * StrideQ. Any strides will
// do that give each place its own thread. They may skip threads, which then have no place.
template <u32 P, u32 Q, u32 StrideP, u32 StrideQ>
struct ThreadLayout {
  static constexpr u32 kRows = P;
  static constexpr u32 kColumns = Q;
  static constexpr u32 kSize = P * Q;
  // One more than the last thread that has a place.
  static constexpr u32 kSpan = (P - 1) * StrideP + (Q - 1) * StrideQ + 1;

  static GPUMEM_CONSTEXPR bool contains(u32 thread) {
    return kIsDense ? thread < kSize : row(thread) < P;
  }

  // These two are for a thread that the layout contains.
  static GPUMEM_CONSTEXPR u32 row(u32 thread) {
    if (kIsDense) return thread / kStrideP % P;
    u32 p = 0;
    while (p < P && !is_in_row(thread, p)) ++p;
    return p;
  }

  static GPUMEM_CONSTEXPR u32 column(u32 thread) {
    return kIsDense ? thread / kStrideQ % Q : (thread - row(thread) * kStrideP) / kStrideQ;
  }

 private:
  // The stride along a side of 1 has no effect.
  static constexpr u32 kStrideP = P == 1 ? 1 : StrideP;
  static constexpr u32 kStrideQ = Q == 1 ? 1 : StrideQ;
  // Row-major or column-major.
  static constexpr bool kIsDense = kSpan == kSize;

  static_assert(P >= 1 && Q >= 1, "a thread layout has at least one row and one column");
  // The nearest places with one thread are StrideQ / g rows and StrideP / g columns apart, where g
  // is the strides' greatest common divisor.
  static_assert(kStrideP != 0 && kStrideQ != 0 &&
                    (kStrideQ >= P * gcd(kStrideP, kStrideQ) ||
                     kStrideP >= Q * gcd(kStrideP, kStrideQ)),
                "these strides put one thread in two places");

  static GPUMEM_CONSTEXPR bool is_in_row(u32 thread, u32 p) {
    const u32 offset = thread - p * kStrideP;  // Before the row, it wraps to a large number.
    return offset % kStrideQ == 0 && offset / kStrideQ < Q;
  }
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
  static_assert(NumThreads >= Threads::kSpan, "the layout has more threads than num_threads");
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
    if (NumThreads > Threads::kSize && !Threads::contains(thread)) return;
    const u32 first_row = Threads::row(thread);
    const u32 first_column = Threads::column(thread) * Width;
#pragma unroll UnrolledRows
    for (u32 i = 0; i < Rows; i += Threads::kRows) {
#pragma unroll
      for (u32 j = 0; j < Columns; j += Threads::kColumns * Width) {
        const u32 row = i + first_row;
        const u32 column = j + first_column;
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

// The same, from or to an address space that the caller names.
template <u32 Width, AddressSpace Space, class T>
GPUMEM_DEVICE void copy_in(T* destination, const T* source) {
  if constexpr (Space == AddressSpace::GENERIC) {
    copy_vector<Width>(destination, source);
  } else {
    *reinterpret_cast<Vector<T, Width>*>(destination) = load<LoadOptions{
        .width = Width, .alignment = alignof(Vector<T, Width>), .address_space = Space}>(source);
  }
}

template <u32 Width, AddressSpace Space, class T>
GPUMEM_DEVICE void copy_out(T* destination, const T* source) {
  if constexpr (Space == AddressSpace::GENERIC) {
    copy_vector<Width>(destination, source);
  } else {
    const auto vector = *reinterpret_cast<const Vector<T, Width>*>(source);
    store<Space>(reinterpret_cast<Vector<T, Width>*>(destination), vector);
  }
}

}  // namespace detail

// Moves `Width` elements at a time, so the generic rows are aligned to that. Threads that have
// no place in the layout idle, provided that `NumThreads` counts them. `row_stride` is in elements.
// `Space` may name the memory that those rows are in, and so get its own instructions.
template <class Threads, u32 Width, class CopierSwizzle = NoSwizzle,
          u32 NumThreads = Threads::kSpan, AddressSpace Space = AddressSpace::GENERIC>
struct SharedToGenericTileCopier {
  static constexpr AddressSpace src_address_space = AddressSpace::SHARED;
  static constexpr AddressSpace dst_address_space = Space;

  template <class T, u32 Rows, u32 Columns, class TileSwizzle>
  static GPUMEM_DEVICE void copy(T* destination, u64 row_stride,
                                 const SharedTile<T, Rows, Columns, TileSwizzle>& source,
                                 u32 thread = threadIdx.x) {
    detail::TileWalk<Threads, Width, CopierSwizzle, NumThreads>::run(
        source, thread, [&](u32 shared, u32 row, u32 column) {
          detail::copy_out<Width, Space>(destination + row * row_stride + column,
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
          detail::copy_out<Width, Space>(destination + row * row_stride + column,
                                         source.elements + shared);
        });
  }
};

// The opposite direction.
template <class Threads, u32 Width, class CopierSwizzle = NoSwizzle,
          u32 NumThreads = Threads::kSpan, AddressSpace Space = AddressSpace::GENERIC>
struct GenericToSharedTileCopier {
  static constexpr AddressSpace src_address_space = Space;
  static constexpr AddressSpace dst_address_space = AddressSpace::SHARED;

  template <class T, u32 Rows, u32 Columns, class TileSwizzle>
  static GPUMEM_DEVICE void copy(SharedTile<T, Rows, Columns, TileSwizzle>& destination,
                                 const T* source, u64 row_stride, u32 thread = threadIdx.x) {
    detail::TileWalk<Threads, Width, CopierSwizzle, NumThreads>::run(
        destination, thread, [&](u32 shared, u32 row, u32 column) {
          detail::copy_in<Width, Space>(destination.elements + shared,
                                        source + row * row_stride + column);
        });
  }
};

}  // namespace gpumem
