// Looks up the row of a table that an index picks.
#pragma once

#include "addressing.cuh"
#include "gpumem/common.cuh"

namespace gpumem::kernels {

inline constexpr u64 kNowhere = ~u64{0};

// Indices [batch, picks] pair the rows of an array [batch, outer, picks, :] with those of a table
// [batch, outer, size, :].
struct RowPairing {
  // The table's row for a row of the array, or kNowhere if its index is out of range.
  template <class Index>
  GPUMEM_DEVICE u64 table_row(u64 row, const Index* indices) const {
    const auto [matrix, pick] = picks.divide(row);
    const Index index = __ldg(indices + outer.divide(matrix).quotient * picks.value + pick);
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): what stays negative is then out of range.
    auto wide = static_cast<u64>(index);
    if constexpr (static_cast<Index>(-1) < Index{1}) wide += index < 0 ? negative_offset : 0;
    return wide < size ? matrix * size + wide : kNowhere;
  }

  Divisor outer;
  Divisor picks;
  u64 size;
  u64 negative_offset;  // `size` if negative indices count from the end, else 0.
};

}  // namespace gpumem::kernels
