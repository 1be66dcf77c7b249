// Arithmetic on a warpgroup's 64 by N float32 values, where a wgmma leaves them.
//
// A thread holds N / 4 columns of two rows, and four neighbouring lanes share each row. So work
// along rows is cheap, and work along columns takes shuffles. Whole warps call every method.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/half.cuh"
#include "gpumem/reduce.cuh"
#include "gpumem/vector.cuh"
#include "gpumem/warp.cuh"
#include "gpumem/wgmma.cuh"

namespace gpumem {

// The place of one of a thread's values in the tile.
struct TilePlace {
  GPUMEM_DEVICE u32 row() const {
    return threadIdx.x % kWarpgroupSize / kWarpSize * 16 + lane_index() / 4 + own_row() * 8;
  }
  GPUMEM_DEVICE u32 column() const { return index / 4 * 8 + lane_index() % 4 * 2 + index % 2; }

  // The same, counting only the thread's own rows and columns.
  GPUMEM_CONSTEXPR u32 own_row() const { return index / 2 % 2; }
  GPUMEM_CONSTEXPR u32 own_column() const { return index / 4 * 2 + index % 2; }

  u32 index;
};

// A number for each of a thread's rows. `rows[place]` picks that of a value of a tile.
struct RowValues {
  GPUMEM_DEVICE float& operator[](TilePlace place) { return values[place.own_row()]; }
  GPUMEM_DEVICE float operator[](TilePlace place) const { return values[place.own_row()]; }

  // Calls f(place) with a place in each of the two rows.
  template <class F>
  static GPUMEM_DEVICE void for_each(F f) {
    f(TilePlace{0});
    f(TilePlace{2});
  }

  // Combines the values of the four lanes that share each row. They all get the same bits, if
  // `combine` commutes.
  template <class Combine>
  GPUMEM_DEVICE RowValues across_lanes(Combine combine) const {
    RowValues all = *this;
#pragma unroll
    for (i32 distance = 1; distance < 4; distance *= 2) {
      for_each([&](TilePlace at) {
        all[at] = combine(all[at], __shfl_xor_sync(~0U, all[at], distance));
      });
    }
    return all;
  }

  float values[2];
};

// A number for each of a thread's columns, in a tile that is N wide.
template <u32 N>
struct ColumnValues {
  GPUMEM_DEVICE float& operator[](TilePlace place) { return values[place.own_column()]; }
  GPUMEM_DEVICE float operator[](TilePlace place) const { return values[place.own_column()]; }

  // Calls f(place) with a place in each of the columns.
  template <class F>
  static GPUMEM_DEVICE void for_each(F f) {
#pragma unroll
    for (u32 i = 0; i < N / 4; ++i) f(TilePlace{i / 2 * 4 + i % 2});
  }

  float values[N / 4];
};

// Shared memory through which one warpgroup reduces its columns. Its warps meet at the named
// barrier `BarrierId`, as in sync_warps.
template <u32 N, u32 BarrierId>
struct ColumnScratch {
  float partials[kWarpsPerWarpgroup][N];
};

template <u32 N>
struct RegisterTile : WgmmaAccumulator<N> {
  GPUMEM_DEVICE float& operator[](TilePlace place) { return this->values[place.index]; }
  GPUMEM_DEVICE float operator[](TilePlace place) const { return this->values[place.index]; }

  // Calls f(place) for each of the thread's values.
  template <class F>
  static GPUMEM_DEVICE void for_each(F f) {
#pragma unroll
    for (u32 i = 0; i < N / 2; ++i) f(TilePlace{i});
  }

  // Replaces each value by f(value, place).
  template <class F>
  GPUMEM_DEVICE void map(F f) {
    for_each([&](TilePlace at) { (*this)[at] = f((*this)[at], at); });
  }

  // Replaces a value by `fill` unless keeps(row, column).
  template <class Keeps>
  GPUMEM_DEVICE void mask(Keeps keeps, float fill) {
    map([&](float x, TilePlace at) { return keeps(at.row(), at.column()) ? x : fill; });
  }

  GPUMEM_DEVICE void scale_rows(const RowValues& factors) {
    map([&](float x, TilePlace at) { return x * factors[at]; });
  }

  // Reduces only the thread's own part of each row. A running sum can stay so until the end, and
  // then go through RowValues::across_lanes.
  template <class Combine>
  GPUMEM_DEVICE RowValues reduce_own_rows(Combine combine) const {
    // Four independent chains hide an instruction's latency.
    float chains[4];
    for_each([&](TilePlace at) {
      float& chain = chains[at.index % 4];
      chain = at.index < 4 ? (*this)[at] : combine(chain, (*this)[at]);
    });
    return {combine(chains[0], chains[1]), combine(chains[2], chains[3])};
  }

  GPUMEM_DEVICE RowValues row_max() const { return reduce_own_rows(Max{}).across_lanes(Max{}); }
  GPUMEM_DEVICE RowValues row_sum() const { return reduce_own_rows(Sum{}).across_lanes(Sum{}); }

  // Reduces each column over the warp's own 16 rows. `combine` must commute.
  template <class Combine>
  GPUMEM_DEVICE ColumnValues<N> reduce_columns(Combine combine) const {
    ColumnValues<N> columns;
    columns.for_each([&](TilePlace at) {
      float x = combine((*this)[at], (*this)[TilePlace{at.index + 2}]);
#pragma unroll
      for (i32 distance = 4; distance < 32; distance *= 2) {
        x = combine(x, __shfl_xor_sync(~0U, x, distance));
      }
      columns[at] = x;
    });
    return columns;
  }

  // The same over all 64 rows. The whole warpgroup calls it.
  template <class Combine, u32 BarrierId>
  GPUMEM_DEVICE ColumnValues<N> reduce_columns(Combine combine,
                                               ColumnScratch<N, BarrierId>& scratch) const {
    ColumnValues<N> columns = reduce_columns(combine);
    float* own = scratch.partials[threadIdx.x % kWarpgroupSize / kWarpSize];
    if (lane_index() < 4) columns.for_each([&](TilePlace at) { own[at.column()] = columns[at]; });
    sync_warps<BarrierId, kWarpsPerWarpgroup>();
    columns.for_each([&](TilePlace at) {
      const auto of = [&](u32 warp) { return scratch.partials[warp][at.column()]; };
      columns[at] = combine(combine(of(0), of(1)), combine(of(2), of(3)));
    });
    sync_warps<BarrierId, kWarpsPerWarpgroup>();  // The next call may now overwrite the scratch.
    return columns;
  }

  template <u32 BarrierId>
  GPUMEM_DEVICE ColumnValues<N> column_max(ColumnScratch<N, BarrierId>& scratch) const {
    return reduce_columns(Max{}, scratch);
  }

  template <u32 BarrierId>
  GPUMEM_DEVICE ColumnValues<N> column_sum(ColumnScratch<N, BarrierId>& scratch) const {
    return reduce_columns(Sum{}, scratch);
  }

  // Rounds the tile to nearest even, as the A of a product that contracts its columns.
  template <Dtype Type>
  GPUMEM_DEVICE RegisterOperand<Type, N / 16> as_operand() const {
    static_assert(N % 16 == 0, "an operand is a multiple of 16 elements deep");
    RegisterOperand<Type, N / 16> operand;
#pragma unroll
    for (u32 i = 0; i < N / 4; ++i) operand.words[i / 4][i % 4] = rounded_pair<Type>(i);
    return operand;
  }

  // Rounds the first `rows` rows to BF16 or F16, and writes them straight to global memory. Rows
  // are `stride` elements apart, and each starts at a multiple of 8 bytes.
  template <Dtype Type>
  GPUMEM_DEVICE void store(void* origin, u64 stride, u32 rows) const {
    store<Type>([&](u32 row) { return row < rows; },
                [&](u32 row) { return static_cast<u16*>(origin) + row * stride; });
  }

  // The same, for each row for which is_stored(row), to address_of(row).
  template <Dtype Type, class IsStored, class AddressOf>
  GPUMEM_DEVICE void store(IsStored is_stored, AddressOf address_of) const {
    const u32 lane = lane_index();
    const bool is_odd = lane % 2 != 0;
    RowValues::for_each([&](TilePlace at) {
      // Neighbouring lanes trade words, so that four lanes write a whole sector of 32 bytes.
      Vector<u32, 2> pieces[ceil_div(N, 16)];
#pragma unroll
      for (u32 i = 0; i != N / 16; ++i) {
        const u32 left = rounded_pair<Type>(4 * i + at.own_row());
        const u32 right = rounded_pair<Type>(4 * i + 2 + at.own_row());
        const u32 got = __shfl_xor_sync(~0U, is_odd ? left : right, 1);
        pieces[i] = {is_odd ? got : left, is_odd ? right : got};
      }
      if (!is_stored(at.row())) return;
      auto* row = reinterpret_cast<u16*>(address_of(at.row()));
      auto* own = reinterpret_cast<Vector<u32, 2>*>(row) + (lane % 2 * 2 + lane % 4 / 2);
#pragma unroll
      for (u32 i = 0; i != N / 16; ++i) own[u64{4} * i] = pieces[i];
      if constexpr (N % 16 != 0) {
        reinterpret_cast<u32*>(row + N - 8)[lane % 4] =
            rounded_pair<Type>(N / 4 - 2 + at.own_row());
      }
    });
  }

 private:
  template <Dtype Type>
  GPUMEM_DEVICE u32 rounded_pair(u32 pair) const {
    static_assert(size_of(Type) == 2, "a tile rounds to BF16 or F16");
    using Half = detail::If<Type == Dtype::BF16, BFloat16, Float16>;
    return Half::pack((*this)[TilePlace{2 * pair}], (*this)[TilePlace{2 * pair + 1}]);
  }
};

}  // namespace gpumem
