// Reduces rows into a table with no atomics, so that the bits are the same on every run.
//
// The caller sorts the rows' keys, which number the table's rows and put dropped rows last. Each
// segment is then a range of sorted positions, and one thread folds one column of it.
//
// Long segments would leave the card idle, so partial results form a tree. A node of level l
// covers kFanIn^l aligned positions, and is computed only if they all have one key. A segment then
// takes fewer than 2 * kFanIn terms from each level, however the indices are spread.
#pragma once

#include "addressing.cuh"
#include "gpumem/common.cuh"
#include "gpumem/load.cuh"
#include "gpumem/options.cuh"
#include "gpumem/store.cuh"
#include "gpumem/vector.cuh"
#include "movement/reduction.cuh"

namespace gpumem::kernels {

struct alignas(16) Segment {
  u32 key;
  u32 begin;
  u32 end;
};

// Lists a segment for each of the table's rows or, `by_position`, for each sorted position, where
// all but a segment's first get an empty one. The caller picks the shorter list.
template <class Key, u32 Threads>
struct FindSegments {
  static constexpr u32 kThreads = Threads;

  struct Shape {
    u64 positions;
    u64 keys;
    u64 by_position;
  };

  static GPUMEM_DEVICE void run(const Key* keys, Segment* segments, const Shape& shape) {
    const u32 item = blockIdx.x * Threads + threadIdx.x;
    const bool by_position = shape.by_position != 0;
    if (item >= (by_position ? shape.positions : shape.keys)) return;
    const u32 key = by_position ? keys[item] : item;
    // The two binary searches run in step, so that their loads overlap.
    u32 begin = 0;
    u32 end = 0;
    const u32 last = shape.positions - 1;
    const u32 leading_zeros = __clz(static_cast<i32>(shape.positions));
    for (u32 step = 1U << (31 - leading_zeros); step > 0; step /= 2) {
      const u32 at_begin = keys[min(begin + step - 1, last)];
      const u32 at_end = keys[min(end + step - 1, last)];
      if (begin + step - 1 <= last && at_begin < key) begin += step;
      if (end + step - 1 <= last && at_end <= key) end += step;
    }
    const bool skipped = by_position && (begin != item || key == shape.keys);
    segments[item] = {.key = key, .begin = begin, .end = skipped ? begin : end};
  }
};

// What the two kernels below share. A thread owns `Width` elements of `T`, and folds them as `Sum`.
template <ReduceOp Op, class T, class Sum, u32 Width, u32 FanIn, u32 Threads>
struct SortedRows {
  static constexpr u32 kThreads = Threads;
  static constexpr u32 kFanIn = FanIn;
  using Element = T;
  using Piece = Vector<T, Width>;
  using Sums = Vector<Sum, Width>;

  // The rows are [batch, outer, picks, inner] and the table is [batch, outer, size, inner], with
  // `inner` in pieces. A column is a place in [outer, inner].
  struct Shape {
    u64 items;  // Nodes or segments.
    u64 level;  // The level of the tree, if the items are nodes.
    u64 positions;
    u64 keys;
    u64 outer;
    u64 picks;
    Divisor size;
    Divisor inner;
    Divisor columns;
  };

  // The terms from `begin` to `end`, less those from `gap_begin` to `gap_end`.
  struct Terms {
    GPUMEM_DEVICE u32 count() const { return end - begin - (gap_end - gap_begin); }
    GPUMEM_DEVICE u32 operator[](u32 i) const {
      return begin + i + (begin + i < gap_begin ? 0 : gap_end - gap_begin);
    }

    u32 begin;
    u32 end;
    u32 gap_begin = 0;
    u32 gap_end = 0;
  };

  // Where a column of a key's batch starts, in an array that has `length` rows in each matrix. It
  // is then indexed by batch * length + row, as keys and unsorted positions are numbered.
  static GPUMEM_DEVICE u64 column_start(const Shape& shape, u32 key, u64 column, u64 length) {
    const u64 batch = shape.size.divide(key).quotient;
    const auto [outer, inner] = shape.inner.divide(column);
    return (batch * (shape.outer - 1) + outer) * length * shape.inner.value + inner;
  }

  // The nodes are stored level by level, from level 1.
  static GPUMEM_DEVICE u64 level_start(const Shape& shape, u32 level) {
    u64 start = 0;
    for (u64 count = shape.positions / FanIn; level > 1; --level, count /= FanIn) start += count;
    return start * shape.columns.value;
  }

  static GPUMEM_DEVICE void fold_rows(Sums& sums, const Terms& terms, const Piece* column,
                                      const u32* order, const Shape& shape) {
    fold(sums, terms, column, shape.inner.value, [&](u32 at) { return __ldg(order + at); });
  }

  static GPUMEM_DEVICE void fold_nodes(Sums& sums, const Terms& terms, const Sums* column,
                                       const Shape& shape) {
    fold(sums, terms, column, shape.columns.value, [](u32 node) { return node; });
  }

  template <class Term>
  static GPUMEM_DEVICE Sums read(const Term* address) {
    return convert<Sum>(bit_cast<Term>(read_bits(address)));
  }

 private:
  template <class Term>
  static GPUMEM_DEVICE Bits<sizeof(Term)> read_bits(const Term* address) {
    return load(reinterpret_cast<const Bits<sizeof(Term)>*>(address))[0];
  }

  template <class Term, class Number>
  static GPUMEM_DEVICE void fold(Sums& sums, const Terms& terms, const Term* column, u64 stride,
                                 Number number_of) {
    // The terms in flight take at most 16 registers. More would lower the occupancy, and most
    // segments are short.
    constexpr u32 kInFlight = sizeof(Term) > 16 ? 2 : 4;
    const u32 count = terms.count();
#pragma unroll 1
    for (u32 first = 0; first < count; first += kInFlight) {
      u32 numbers[kInFlight];
#pragma unroll
      for (u32 i = 0; i < kInFlight; ++i) numbers[i] = number_of(terms[min(first + i, count - 1)]);
      Bits<sizeof(Term)> values[kInFlight];
#pragma unroll
      for (u32 i = 0; i < kInFlight; ++i) {
        if (first + i < count) values[i] = read_bits(column + numbers[i] * stride);
      }
#pragma unroll
      for (u32 i = 0; i < kInFlight; ++i) {
        if (first + i < count) fold_into<Op>(sums, bit_cast<Term>(values[i]));
      }
    }
  }
};

// Computes one level of the tree, from the level below.
template <class Rows, class Key>
struct FoldNodes : Rows {
  static GPUMEM_DEVICE void run(const Rows::Piece* rows, const Key* keys, const u32* order,
                                Rows::Sums* nodes, const Rows::Shape& shape) {
    const auto [node, column] =
        shape.columns.divide(u64{blockIdx.x} * Rows::kThreads + threadIdx.x);
    if (node >= shape.items) return;
    u32 span = 1;
    for (u32 level = 0; level < shape.level; ++level) span *= Rows::kFanIn;
    const u32 key = keys[node * span];
    if (key == shape.keys || key != keys[node * span + span - 1]) return;

    // Starting from the first child needs no identity, and keeps the sign of a zero.
    const u32 first = node * Rows::kFanIn;
    const typename Rows::Terms others{.begin = first + 1, .end = first + Rows::kFanIn};
    typename Rows::Sums sums;
    if (shape.level == 1) {
      rows += Rows::column_start(shape, key, column, shape.picks);
      sums = Rows::read(rows + order[first] * shape.inner.value);
      Rows::fold_rows(sums, others, rows, order, shape);
    } else {
      const auto* below = nodes + Rows::level_start(shape, shape.level - 1) + column;
      sums = Rows::read(below + first * shape.columns.value);
      Rows::fold_nodes(sums, others, below, shape);
    }
    store(nodes + Rows::level_start(shape, shape.level) + node * shape.columns.value + column,
          sums);
  }
};

// Folds each segment into its row of the table. Unless `InPlace`, the table starts as zeros.
template <class Rows, bool InPlace>
struct FoldSegments : Rows {
  static GPUMEM_DEVICE void run(const Rows::Piece* rows, const Segment* segments, const u32* order,
                                const Rows::Sums* nodes, Rows::Piece* table,
                                const Rows::Shape& shape) {
    const auto [item, column] =
        shape.columns.divide(u64{blockIdx.x} * Rows::kThreads + threadIdx.x);
    if (item >= shape.items) return;
    const auto [key, begin, end] = segments[item];
    if (InPlace && begin == end) return;

    table += Rows::column_start(shape, key, column, shape.size.value) + key * shape.inner.value;
    typename Rows::Sums sums{};
    if constexpr (InPlace) sums = Rows::read(table);
    auto terms = outside_whole_nodes(begin, end);
    Rows::fold_rows(sums, terms, rows + Rows::column_start(shape, key, column, shape.picks), order,
                    shape);
    for (u32 level = 1; terms.gap_begin < terms.gap_end; ++level) {
      terms = outside_whole_nodes(terms.gap_begin / Rows::kFanIn, terms.gap_end / Rows::kFanIn);
      Rows::fold_nodes(sums, terms, nodes + Rows::level_start(shape, level) + column, shape);
    }
    store(table, convert<typename Rows::Element>(sums));
  }

 private:
  // The gap is what the level above covers.
  static GPUMEM_DEVICE typename Rows::Terms outside_whole_nodes(u32 begin, u32 end) {
    const u32 gap_begin = round_up(begin, Rows::kFanIn);
    const u32 gap_end = end / Rows::kFanIn * Rows::kFanIn;
    return {.begin = begin, .end = end, .gap_begin = gap_begin, .gap_end = max(gap_begin, gap_end)};
  }
};

}  // namespace gpumem::kernels
