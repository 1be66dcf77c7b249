// copy, take, and the transpositions that keep the last axis: each fills a dense result with units
// of `Bytes` bytes, and they differ only in where a unit comes from.
//
// The units pass through registers. A thread issues all its loads before its first store, and the
// SM's 2048 threads then have more in flight than its shared memory could hold for bulk copies.
#pragma once

#include "addressing.cuh"
#include "gpumem/common.cuh"
#include "gpumem/load.cuh"
#include "gpumem/store.cuh"
#include "movement/row_pairing.cuh"

namespace gpumem::kernels {

template <u32 Bytes, u32 Threads, u32 UnitsPerThread>
struct Mover {
  using Unit = Bits<Bytes>;
  static constexpr u32 kThreads = Threads;

  // `locate` gives the source of each of `count` units, at least one. If there is a `fill`, it may
  // give kNowhere.
  static GPUMEM_DEVICE void move(const Unit* source, Unit* destination, u64 count, auto locate,
                                 const Unit* fill = nullptr) {
    const auto is_filled = [&](u64 from) { return fill != nullptr && from == kNowhere; };
    const u64 first = u64{blockIdx.x} * Threads * UnitsPerThread + threadIdx.x;
    // Loads are clamped rather than skipped: a branch round each would make them wait in turn.
    u64 from[UnitsPerThread];
#pragma unroll
    for (u32 i = 0; i < UnitsPerThread; ++i) {
      from[i] = locate(min(first + u64{i} * Threads, count - 1));
    }
    Unit units[UnitsPerThread];
#pragma unroll
    for (u32 i = 0; i < UnitsPerThread; ++i) {
      // Loads go through L1, so that a row that every thread wants does not queue at one slice of
      // L2. They are not `read_only`, which would let ptxas move one behind the stores.
      units[i] = load(source + (is_filled(from[i]) ? 0 : from[i]))[0];
    }
#pragma unroll
    for (u32 i = 0; i < UnitsPerThread; ++i) {
      const u64 to = first + u64{i} * Threads;
      if (is_filled(from[i])) units[i] = *fill;
      if (to < count) store(destination + to, units[i]);
    }
  }
};

template <class Mover>
struct Copy : Mover {
  using Unit = typename Mover::Unit;

  struct Shape {
    u64 bytes;
  };

  static GPUMEM_DEVICE void run(const Unit* source, Unit* destination, const Shape& shape) {
    const u64 count = shape.bytes / sizeof(Unit);
    if (count > 0) Mover::move(source, destination, count, [](u64 unit) { return unit; });
    const u64 odd_byte = count * sizeof(Unit) + threadIdx.x;
    if (blockIdx.x == 0 && odd_byte < shape.bytes) {
      reinterpret_cast<u8*>(destination)[odd_byte] = reinterpret_cast<const u8*>(source)[odd_byte];
    }
  }
};

template <class Mover, u32 Rank>
struct Permute : Mover {
  using Unit = typename Mover::Unit;

  struct Shape {
    u64 count;
    Strided<Rank> source;  // Its axes are in the result's order.
  };

  static GPUMEM_DEVICE void run(const Unit* source, Unit* destination, const Shape& shape) {
    Mover::move(source, destination, shape.count,
                [&](u64 unit) { return shape.source.offset(unit); });
  }
};

template <class Mover, class Index>
struct Take : Mover {
  using Unit = typename Mover::Unit;

  struct Shape {
    u64 count;
    Divisor row_units;
    RowPairing pairing;
    u64 fill[2];  // One element, repeated.
  };

  static GPUMEM_DEVICE void run(const Unit* table, const Index* indices, Unit* rows,
                                const Shape& shape) {
    Unit fill;
    memcpy(&fill, shape.fill, sizeof(fill));
    const auto locate = [&](u64 unit) {
      const auto [row, column] = shape.row_units.divide(unit);
      const u64 from = shape.pairing.table_row(row, indices);
      return from == kNowhere ? kNowhere : from * shape.row_units.value + column;
    };
    Mover::move(table, rows, shape.count, locate, &fill);
  }
};

}  // namespace gpumem::kernels
