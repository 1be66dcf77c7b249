// What the kernels share that rotate or normalise attention heads.
//
// `Config::Rotation` is generated from the model's own arithmetic. It takes the bits of a pair of a
// head's features, of an entry of each table, in a gradient of the pair that the forward pass kept,
// and of the head's sums. `Config::Terms` takes the same, and gives what the pair adds to each sum.
// A term reads only earlier sums. Both functions work on two pairs at a time.
#pragma once

#include "gpumem/common.cuh"

namespace gpumem::kernels {

// A run of whole heads, such as the queries'. Columns outside all sections stay as they are.
struct HeadSection {
  const u32* tables;   // Those with a row for each position, such as sines.
  const u32* vectors;  // Those with one row, such as a norm's scale.
  u32 period;          // The tables repeat after this many tokens.
  u32 first_column;
  u32 end_column;
};

template <class Config>
struct HeadOperands {
  static constexpr u32 kEntries = 2;
  static constexpr u32 kKept = kEntries + Config::kTables;
  static constexpr u32 kSums = kKept + (Config::kReadsKept ? 2 : 0);

  // What each of the two pairs adds to one of its head's sums.
  GPUMEM_DEVICE void add_terms(u32 sum, float (&totals)[2]) const {
    if constexpr (Config::kSums > 0) {
      u32 terms[2 * Config::kSums];
      Config::Terms::apply(nullptr, bits, terms);
      totals[0] += __uint_as_float(terms[2 * sum]);
      totals[1] += __uint_as_float(terms[2 * sum + 1]);
    }
  }

  u32 bits[kSums + Config::kSums][2] = {};
};

}  // namespace gpumem::kernels
