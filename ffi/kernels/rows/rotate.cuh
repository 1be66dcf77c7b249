// Applies a rotary embedding in place, with a warp for each token. The backward pass uses it on
// attention's gradients, of which it reads and writes only the queries' and the keys'.
//
// `Config::Rotation` is as in gemm/rotary_epilogue.cuh, but gives its results packed in 16 bits.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/half.cuh"
#include "gpumem/store.cuh"
#include "gpumem/vector.cuh"
#include "gpumem/warp.cuh"

namespace gpumem::kernels {

template <class Config>
class Rotate {
  using Half = detail::If<Config::kType == Dtype::BF16, BFloat16, Float16>;
  static constexpr u32 kHeadSize = Config::kHeadSize;
  static constexpr u32 kTables = Config::kTables;
  // A lane has the same pairs of several heads, and so reads its entries of the tables only once.
  static constexpr u32 kPairs = 8;
  static constexpr u32 kLanesPerHead = kHeadSize / 2 / kPairs;
  static constexpr u32 kStride = kWarpSize / kLanesPerHead * kHeadSize;
  static constexpr u32 kHeadsInFlight = 4;
  // A lane's features of a head lie in two runs, this far apart.
  static constexpr u32 kToSecondRun = Config::kInterleaved ? kPairs : kHeadSize / 2;

  using Run = Vector<u32, kPairs / 2>;
  using Entries = Vector<u32, kPairs>;

 public:
  struct Section {
    const u32* tables;  // [period][tables][pairs of a head]
    u32 period;
    u32 first_column;
    u32 end_column;
  };

  static GPUMEM_DEVICE void run(void* features, u32 rows, u32 columns,
                                const Section (&sections)[Config::kSections]) {
    const u32 row = blockIdx.x * (blockDim.x / kWarpSize) + warp_index();
    if (row >= rows) return;
    Half* own = static_cast<Half*>(features) + u64{row} * columns;
#pragma unroll
    for (const Section& section : sections) rotate_section(own, row, section);
  }

 private:
  static GPUMEM_DEVICE void rotate_section(Half* features, u32 row, const Section& section) {
    const u32 part = lane_index() % kLanesPerHead;
    const auto* tables = reinterpret_cast<const Entries*>(section.tables);
    Entries entries[kTables];
#pragma unroll
    for (u32 i = 0; i < kTables; ++i) {
      entries[i] = tables[(u64{row % section.period} * kTables + i) * kLanesPerHead + part];
    }

    const u32 in_head = part * (Config::kInterleaved ? 2 * kPairs : kPairs);
    const auto run_at = [&](u32 head, u32 run) -> Run& {
      return *reinterpret_cast<Run*>(features + head + in_head + run * kToSecondRun);
    };
    const u32 own_first = section.first_column + lane_index() / kLanesPerHead * kHeadSize;
#pragma unroll 1
    for (u32 first = own_first; first < section.end_column; first += kHeadsInFlight * kStride) {
      Run runs[kHeadsInFlight][2] = {};
#pragma unroll
      for (u32 i = 0; i < 2 * kHeadsInFlight; ++i) {
        const u32 head = first + i / 2 * kStride;
        if (head < section.end_column) runs[i / 2][i % 2] = run_at(head, i % 2);
      }
#pragma unroll
      for (u32 i = 0; i < kHeadsInFlight; ++i) {
        const u32 head = first + i * kStride;
        if (head >= section.end_column) break;
        rotate_pairs(runs[i], entries);
        store(&run_at(head, 0), runs[i][0]);
        store(&run_at(head, 1), runs[i][1]);
      }
    }
  }

  // It takes two pairs at a time, their first features in one word and their second in another.
  static GPUMEM_DEVICE void rotate_pairs(Run (&runs)[2], const Entries (&entries)[kTables]) {
#pragma unroll
    for (u32 two = 0; two < kPairs / 2; ++two) {
      u32& first = Config::kInterleaved ? runs[two / 2][two % 2 * 2] : runs[0][two];
      u32& second = Config::kInterleaved ? runs[two / 2][two % 2 * 2 + 1] : runs[1][two];
      u32 words[] = {first, second};
      if constexpr (Config::kInterleaved) transpose(words);
      u32 operands[2 + kTables][2];
#pragma unroll
      for (u32 i = 0; i < 2 * (2 + kTables); ++i) {
        operands[i / 2][i % 2] = i < 4 ? __float_as_uint(Half::unpack(words[i / 2])[i % 2])
                                       : entries[i / 2 - 2][2 * two + i % 2];
      }
      Config::Rotation::apply(nullptr, operands, words);
      if constexpr (Config::kInterleaved) transpose(words);
      first = words[0];
      second = words[1];
    }
  }

  // As a matrix of 2 x 2 elements.
  static GPUMEM_DEVICE void transpose(u32 (&words)[2]) {
    const u32 lows = __byte_perm(words[0], words[1], 0x5410);
    words[1] = __byte_perm(words[0], words[1], 0x7632);
    words[0] = lows;
  }
};

}  // namespace gpumem::kernels
