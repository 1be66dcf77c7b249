// Applies a rotary embedding to the sums of a projection, before they are stored.
//
// A rotation mixes pairs of a head's features: neighbours, or one from each half. Either way, wgmma
// has left both in one thread. `Config::Rotation` is generated from the model's own arithmetic. It
// takes the bits of a pair's two sums and of an entry of each table, for two rows at a time.
#pragma once

#include "gemm/hopper_parts.cuh"
#include "gpumem/common.cuh"
#include "gpumem/vector.cuh"
#include "gpumem/warp.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

// A run of whole heads, such as the queries'. Columns outside all sections stay as they are.
struct RotarySection {
  // [a thread's groups of four pairs][tables][period][lanes of a row][pairs]
  const u32* tables;
  u32 period;  // The tables repeat after this many rows.
  u32 first_column;
  u32 end_column;
};

template <class Config>
class RotaryEpilogue : public HopperPlainEpilogue<Config> {
  using Plain = HopperPlainEpilogue<Config>;
  using Consumers = HopperConsumers<Config>;
  static constexpr u32 kHeadSize = Config::kHeadSize;
  static constexpr u32 kTables = Config::kTables;
  static constexpr u32 kGroup = 4;
  static_assert(Config::kTileN % kHeadSize == 0 && kHeadSize % (8 * kGroup) == 0,
                "a tile holds whole heads, and a thread whole groups of their pairs");

  using Entries = Vector<u32, kGroup>;

 public:
  struct Destination {
    const Plain::Destination& c;
    RotarySection sections[Config::kSections];
  };

  GPUMEM_DEVICE RotaryEpilogue(const Destination& to, const GemmShape& shape,
                               Plain::Staging& staging, Plain::Buffers& buffers, u32 warp)
      : Plain(to.c, shape, staging, buffers, warp),
        to_(to),
        first_row_(Consumers::first_row(warp) + warp % kWarpsPerWarpgroup * 16) {}

  static GPUMEM_DEVICE void prefetch_maps(const Destination& to) { Plain::prefetch_maps(to.c); }

  GPUMEM_DEVICE void take(Consumers::Accumulators& sums, const WorkTile& tile) {
#pragma unroll
    for (const RotarySection& section : to_.sections) {
      if (tile.n >= section.end_column || tile.n + Config::kTileN <= section.first_column) continue;
#pragma unroll
      for (u32 slab = 0; slab < Consumers::kSlabs; ++slab) {
        const u32 row = tile.m + first_row_ + slab * kWgmmaM + lane_index() / 4;
        rotate_rows(sums[slab].values, section, row, tile.n);
      }
    }
    Plain::take(sums, tile);
  }

 private:
  // The thread has `row`, and the one 8 below. Rows past the edge are never stored.
  static GPUMEM_DEVICE void rotate_rows(float* sums, const RotarySection& section, u32 row,
                                        u32 first_column) {
    const u32 rows[] = {row % section.period, (row + 8) % section.period};
    const auto* own = reinterpret_cast<const Entries*>(section.tables) + lane_index() % 4;
#pragma unroll
    for (u32 group = 0; group < kHeadSize / 8 / kGroup; ++group) {
      Entries entries[kTables][2];
#pragma unroll
      for (u32 i = 0; i < 2 * kTables; ++i) {
        const u64 first_row = u64{group * kTables + i / 2} * section.period;
        entries[i / 2][i % 2] = own[(first_row + rows[i % 2]) * 4];
      }
#pragma unroll
      for (u32 head = 0; head < Config::kTileN; head += kHeadSize) {
        const u32 column = first_column + head;
        if (column < section.first_column || column >= section.end_column) continue;
#pragma unroll
        for (u32 i = 0; i < kGroup; ++i) rotate_pair(sums + head / 2, group * kGroup + i, entries);
      }
    }
  }

  // Of each 8 columns, a thread has two neighbours in its upper row, and then two in its lower.
  static GPUMEM_DEVICE void rotate_pair(float* head, u32 pair,
                                        const Entries (&entries)[kTables][2]) {
    constexpr u32 kToPartner = Config::kInterleaved ? 1 : kHeadSize / 4;
    float* first = head + (Config::kInterleaved ? pair * 4 : pair / 2 * 4 + pair % 2);
    const auto sum = [&](u32 i) -> float& { return first[i / 2 * kToPartner + i % 2 * 2]; };
    u32 operands[2 + kTables][2];
#pragma unroll
    for (u32 i = 0; i < 2 * (2 + kTables); ++i) {
      operands[i / 2][i % 2] =
          i < 4 ? __float_as_uint(sum(i)) : entries[i / 2 - 2][i % 2][pair % kGroup];
    }
    u32 results[4];
    Config::Rotation::apply(nullptr, operands, results);
#pragma unroll
    for (u32 i = 0; i < 4; ++i) sum(i) = __uint_as_float(results[i]);
  }

  const Destination& to_;
  u32 first_row_;
};

}  // namespace gpumem::kernels
