// Applies a norm of each head, a rotary embedding, or both, in place, with a warp for each token.
// The backward pass uses it on attention's gradients, of which it reads and writes only the
// queries' and the keys'.
//
// gemm/head_formula.cuh has the functions' operands. Here their two pairs are of one head, and
// `Config::Rotation` gives its results packed in 16 bits, and then the terms of its totals.
#pragma once

#include "gemm/head_formula.cuh"
#include "gpumem/common.cuh"
#include "gpumem/half.cuh"
#include "gpumem/store.cuh"
#include "gpumem/vector.cuh"
#include "gpumem/warp.cuh"

namespace gpumem::kernels {

// Adds up the lanes that differ only in the bits from `First` to below `End`. All get the same sum.
template <u32 First, u32 End>
GPUMEM_DEVICE float sum_of_lanes(float value) {
#pragma unroll
  for (u32 bit = First; bit < End; bit *= 2)
    value += __shfl_xor_sync(~0U, value, static_cast<int>(bit));
  return value;
}

// A section's tables are [period][tables][pairs of a head], and its vectors have a period of 1.
template <class Config>
class Rotate {
  using Half = detail::If<Config::kType == Dtype::BF16, BFloat16, Float16>;
  using Operands = HeadOperands<Config>;
  static constexpr u32 kHeadSize = Config::kHeadSize;
  static constexpr u32 kTables = Config::kTables;
  static constexpr u32 kTotals = Config::kTotals;
  // A lane has the same pairs of several heads, and so reads its entries of the tables only once.
  // A gradient takes half as many, since it also holds the kept ones and its totals.
  static constexpr u32 kPairs = Config::kReadsKept ? 4 : 8;
  static constexpr u32 kLanesPerHead = kHeadSize / 2 / kPairs;
  static constexpr u32 kStride = kWarpSize / kLanesPerHead * kHeadSize;
  static constexpr u32 kHeadsInFlight = 4;
  // A lane's features of a head lie in two runs, this far apart.
  static constexpr u32 kToSecondRun = Config::kInterleaved ? kPairs : kHeadSize / 2;

  using Run = Vector<u32, kPairs / 2>;
  using Entries = Vector<u32, kPairs>;
  using Total = Vector<float, kPairs>;

  // A lane's share of a head.
  struct Head {
    Run runs[2];
    Run kept[2];
  };

 public:
  struct Arrays {
    void* features;  // [rows][columns]
    void* kept;      // [rows][the columns up to the last section's end]
    float* totals;   // [rows][sections][totals][pairs of a head]
    u32 rows;
    u32 columns;
  };

  static GPUMEM_DEVICE void run(const Arrays& arrays,
                                const HeadSection (&sections)[Config::kSections]) {
    const u32 row = blockIdx.x * (blockDim.x / kWarpSize) + warp_index();
    if (row >= arrays.rows) return;
    const u32 kept_columns = sections[Config::kSections - 1].end_column;
#pragma unroll
    for (u32 i = 0; i < Config::kSections; ++i) {
      Total totals[kTotals + 1] = {};  // An array cannot be empty.
      apply(arrays, row, kept_columns, sections[i], totals);
      store_totals(totals, arrays.totals, u64{row} * Config::kSections + i);
    }
  }

 private:
  static GPUMEM_DEVICE u32 part() { return lane_index() % kLanesPerHead; }

  static GPUMEM_DEVICE void apply(const Arrays& arrays, u32 row, u32 kept_columns,
                                  const HeadSection& section, Total* totals) {
    const auto features = [&](u32 head) {
      return share_of(arrays.features, u64{row} * arrays.columns + head);
    };
    const auto kept = [&](u32 head) {
      return share_of(arrays.kept, u64{row} * kept_columns + head);
    };
    Entries entries[kTables];
#pragma unroll
    for (u32 i = 0; i < kTables; ++i) entries[i] = load_entries(section, i, row);

    // All lanes take every turn, since they add up their heads together.
#pragma unroll 1
    for (u32 first = section.first_column; first < section.end_column;
         first += kHeadsInFlight * kStride) {
      const u32 own_first = first + lane_index() / kLanesPerHead * kHeadSize;
      Head heads[kHeadsInFlight] = {};
#pragma unroll
      for (u32 i = 0; i < kHeadsInFlight; ++i) {
        const u32 column = own_first + i * kStride;
        if (column >= section.end_column) break;
        load_runs(heads[i].runs, features(column));
        if constexpr (Config::kReadsKept) load_runs(heads[i].kept, kept(column));
      }
#pragma unroll
      for (u32 i = 0; i < kHeadsInFlight; ++i) {
        if (first + i * kStride >= section.end_column) break;
        Operands operands;
        add_up(heads[i], entries, operands);
        const u32 column = own_first + i * kStride;
        if (column >= section.end_column) continue;
        if constexpr (Config::kWritesKept) store_runs(kept(column), heads[i].runs);
        rotate_pairs(heads[i], entries, operands, totals);
        store_runs(features(column), heads[i].runs);
      }
    }
  }

  static GPUMEM_DEVICE void store_totals(Total* totals, float* all, u64 place) {
#pragma unroll
    for (u32 i = 0; i != kTotals; ++i) {
#pragma unroll
      for (u32 pair = 0; pair < kPairs; ++pair) {
        totals[i][pair] = sum_of_lanes<kLanesPerHead, kWarpSize>(totals[i][pair]);
      }
      if (lane_index() < kLanesPerHead) {
        reinterpret_cast<Total*>(all)[(place * kTotals + i) * kLanesPerHead + part()] = totals[i];
      }
    }
  }

  static GPUMEM_DEVICE Entries load_entries(const HeadSection& section, u32 table, u32 row) {
    constexpr u32 kVarying = kTables - Config::kVectors;
    const bool varies = table + Config::kVectors < kTables;
    const u64 place = varies ? u64{row % section.period} * kVarying + table : table - kVarying;
    const auto* all = reinterpret_cast<const Entries*>(varies ? section.tables : section.vectors);
    return all[place * kLanesPerHead + part()];
  }

  // The lane's first feature of the head that starts at that element.
  static GPUMEM_DEVICE Half* share_of(void* array, u64 head) {
    return static_cast<Half*>(array) + head + part() * (Config::kInterleaved ? 2 * kPairs : kPairs);
  }

  static GPUMEM_DEVICE void load_runs(Run (&runs)[2], const Half* first) {
    runs[0] = *reinterpret_cast<const Run*>(first);
    runs[1] = *reinterpret_cast<const Run*>(first + kToSecondRun);
  }

  static GPUMEM_DEVICE void store_runs(Half* first, const Run (&runs)[2]) {
    store(reinterpret_cast<Run*>(first), runs[0]);
    store(reinterpret_cast<Run*>(first + kToSecondRun), runs[1]);
  }

  // Gives `operands` the head's sums.
  static GPUMEM_DEVICE void add_up(Head& head, const Entries (&entries)[kTables],
                                   Operands& operands) {
#pragma unroll
    for (u32 sum = 0; sum != Config::kSums; ++sum) {
      float own[2] = {};
#pragma unroll
      for (u32 two = 0; two < kPairs / 2; ++two) {
        read_pairs(head, two, entries, operands);
        operands.add_terms(sum, own);
      }
      const u32 total = __float_as_uint(sum_of_lanes<1, kLanesPerHead>(own[0] + own[1]));
      operands.bits[Operands::kSums + sum][0] = operands.bits[Operands::kSums + sum][1] = total;
    }
  }

  static GPUMEM_DEVICE void rotate_pairs(Head& head, const Entries (&entries)[kTables],
                                         Operands& operands, Total* totals) {
#pragma unroll
    for (u32 two = 0; two < kPairs / 2; ++two) {
      read_pairs(head, two, entries, operands);
      u32 results[2 + 2 * kTotals];
      Config::Rotation::apply(nullptr, operands.bits, results);
      if constexpr (Config::kInterleaved) transpose(results);
      word_of(head.runs, two, 0) = results[0];
      word_of(head.runs, two, 1) = results[1];
#pragma unroll
      for (u32 i = 0; i != 2 * kTotals; ++i) {
        totals[i / 2][2 * two + i % 2] += __uint_as_float(results[2 + i]);
      }
    }
  }

  static GPUMEM_DEVICE void read_pairs(Head& head, u32 two, const Entries (&entries)[kTables],
                                       Operands& operands) {
    u32 words[] = {word_of(head.runs, two, 0), word_of(head.runs, two, 1)};
    u32 kept[] = {word_of(head.kept, two, 0), word_of(head.kept, two, 1)};
    if constexpr (Config::kInterleaved) {
      transpose(words);
      transpose(kept);
    }
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      operands.bits[i / 2][i % 2] = __float_as_uint(Half::unpack(words[i / 2])[i % 2]);
      if constexpr (Config::kReadsKept) {
        operands.bits[Operands::kKept + i / 2][i % 2] = kept[i / 2] >> (i % 2 * 16) & 0xffff;
      }
    }
#pragma unroll
    for (u32 i = 0; i < 2 * kTables; ++i) {
      operands.bits[Operands::kEntries + i / 2][i % 2] = entries[i / 2][2 * two + i % 2];
    }
  }

  // Two pairs lie in two words. Unless they are interleaved, one has their first features.
  static GPUMEM_DEVICE u32& word_of(Run (&runs)[2], u32 two, u32 word) {
    constexpr u32 kWords = kPairs / 2;
    if (Config::kInterleaved) return runs[(2 * two + word) / kWords][(2 * two + word) % kWords];
    return runs[word][two];
  }

  // The first two words, as a matrix of 2 x 2 elements.
  static GPUMEM_DEVICE void transpose(u32* words) {
    const u32 lows = __byte_perm(words[0], words[1], 0x5410);
    words[1] = __byte_perm(words[0], words[1], 0x7632);
    words[0] = lows;
  }
};

}  // namespace gpumem::kernels
