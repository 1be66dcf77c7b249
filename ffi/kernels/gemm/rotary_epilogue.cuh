// Applies a norm of each head, a rotary embedding, or both, to a projection before it is stored.
//
// A rotation mixes pairs of a head's features: neighbours, or one from each half. Either way, wgmma
// has left both in one thread, and the whole head in four. head_formula.cuh has the functions'
// operands. Here their two pairs are those of two rows.
#pragma once

#include "gemm/head_formula.cuh"
#include "gemm/hopper_parts.cuh"
#include "gpumem/common.cuh"
#include "gpumem/reduce.cuh"
#include "gpumem/register_tile.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/vector.cuh"
#include "gpumem/warp.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

// A section's tables are [a thread's groups of four pairs][tables][period][lanes of a row][pairs].
// Its vectors are the same, with a period of 1.
template <class Config>
class RotaryEpilogue {
  using Store = Config::Store;
  using Consumers = HopperConsumers<Config>;
  using Operands = HeadOperands<Config>;
  static constexpr u32 kHeadSize = Config::kHeadSize;
  static constexpr u32 kHeads = Config::kTileN / kHeadSize;
  static constexpr u32 kTables = Config::kTables;
  static constexpr u32 kLanesPerRow = 4;
  static constexpr u32 kPairs = kHeadSize / 2 / kLanesPerRow;
  static constexpr u32 kGroup = 4;
  static_assert(Config::kTileN % kHeadSize == 0 && kPairs % kGroup == 0,
                "a tile holds whole heads, and a thread whole groups of their pairs");

  using Entries = Vector<u32, kGroup>;

 public:
  using Staging = Store::Staging;
  struct Buffers {};
  struct Destination {
    const TensorMap& c;
    const TensorMap* kept;  // For the sections as they were, which a norm's gradient needs.
    HeadSection sections[Config::kSections];
  };

  GPUMEM_DEVICE RotaryEpilogue(const Destination& to, const GemmShape& shape, Staging& staging,
                               Buffers& /*buffers*/, u32 warp)
      : to_(to),
        store_(to.c, shape.m, shape.n, staging),
        first_row_(Consumers::first_row(warp) + warp % kWarpsPerWarpgroup * Store::Chunk::kRows) {}

  static GPUMEM_DEVICE void prefetch_maps(const Destination& to) { prefetch_tensor_map(to.c); }
  GPUMEM_DEVICE void expect(const WorkTile& /*tile*/) {}
  GPUMEM_DEVICE void step() {}
  GPUMEM_DEVICE void drain() { store_.drain(); }

  GPUMEM_DEVICE void take(Consumers::Accumulators& sums, const WorkTile& tile) {
#pragma unroll
    for (u32 slab = 0; slab < Consumers::kSlabs; ++slab) {
      const u32 row = first_row_ + slab * kWgmmaM;
      float* values = sums[slab].values;
      if constexpr (Config::kWritesKept) {
        const u32 end = to_.sections[Config::kSections - 1].end_column;
        if (tile.n < end) store(*to_.kept, values, tile, row);
      }
#pragma unroll
      for (const HeadSection& section : to_.sections) {
        if (tile.n < section.end_column && tile.n + Config::kTileN > section.first_column) {
          apply(values, section, tile.m + row + lane_index() / kLanesPerRow, tile.n);
        }
      }
      store(to_.c, values, tile, row);
    }
  }

 private:
  GPUMEM_DEVICE void store(const TensorMap& map, const float* values, const WorkTile& tile,
                           u32 row) {
#pragma unroll
    for (u32 column = 0; column < Config::kTileN; column += Store::Chunk::kColumns) {
      store_.store_to(map, Store::Chunk::from(values + column / 2), tile, row, column);
    }
  }

  // The thread has `row`, and the one 8 below. Rows past the edge are never stored.
  static GPUMEM_DEVICE void apply(float* values, const HeadSection& section, u32 row,
                                  u32 first_column) {
    const u32 rows[] = {row % section.period, (row + 8) % section.period};
    Operands heads[kHeads];
#pragma unroll
    for (u32 head = 0; head < kHeads; ++head) add_up(values + head * kHeadSize / 2, heads[head]);
#pragma unroll
    for (u32 group = 0; group < kPairs / kGroup; ++group) {
      Entries entries[kTables][2];
#pragma unroll
      for (u32 i = 0; i < 2 * kTables; ++i) {
        entries[i / 2][i % 2] = load_entries(section, group, i / 2, rows[i % 2]);
      }
#pragma unroll
      for (u32 head = 0; head < kHeads; ++head) {
        const u32 column = first_column + head * kHeadSize;
        if (column < section.first_column || column >= section.end_column) continue;
#pragma unroll
        for (u32 i = 0; i < kGroup; ++i) {
          rotate_pair(values + head * kHeadSize / 2, group * kGroup + i, entries, heads[head]);
        }
      }
    }
  }

  static GPUMEM_DEVICE Entries load_entries(const HeadSection& section, u32 group, u32 table,
                                            u32 row) {
    constexpr u32 kVarying = kTables - Config::kVectors;
    const bool varies = table + Config::kVectors < kTables;
    const u64 place = varies ? u64{group * kVarying + table} * section.period + row
                             : group * Config::kVectors + table - kVarying;
    const auto* all = reinterpret_cast<const Entries*>(varies ? section.tables : section.vectors);
    return all[place * kLanesPerRow + lane_index() % kLanesPerRow];
  }

  // Gives `operands` the sums of the head's two rows.
  static GPUMEM_DEVICE void add_up(float* head, Operands& operands) {
#pragma unroll
    for (u32 sum = 0; sum != Config::kSums; ++sum) {
      RowValues own{};
#pragma unroll
      for (u32 pair = 0; pair < kPairs; ++pair) {
        read_pair(head, pair, operands);
        operands.add_terms(sum, own.values);
      }
      const RowValues totals = own.across_lanes(Sum{});
#pragma unroll
      for (u32 i = 0; i < 2; ++i) {
        operands.bits[Operands::kSums + sum][i] = __float_as_uint(totals.values[i]);
      }
    }
  }

  static GPUMEM_DEVICE void rotate_pair(float* head, u32 pair, const Entries (&entries)[kTables][2],
                                        Operands& operands) {
    read_pair(head, pair, operands);
#pragma unroll
    for (u32 i = 0; i < 2 * kTables; ++i) {
      operands.bits[Operands::kEntries + i / 2][i % 2] = entries[i / 2][i % 2][pair % kGroup];
    }
    u32 results[4];
    Config::Rotation::apply(nullptr, operands.bits, results);
#pragma unroll
    for (u32 i = 0; i < 4; ++i) head[place_of(pair, i / 2, i % 2)] = __uint_as_float(results[i]);
  }

  static GPUMEM_DEVICE void read_pair(const float* head, u32 pair, Operands& operands) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      operands.bits[i / 2][i % 2] = __float_as_uint(head[place_of(pair, i / 2, i % 2)]);
    }
  }

  // Of each 8 columns, a thread has two neighbours in its upper row, and then two in its lower.
  static GPUMEM_CONSTEXPR u32 place_of(u32 pair, u32 feature, u32 row) {
    if (Config::kInterleaved) return pair * 4 + row * 2 + feature;
    return feature * kHeadSize / 4 + pair / 2 * 4 + row * 2 + pair % 2;
  }

  const Destination& to_;
  Store store_;
  u32 first_row_;
};

}  // namespace gpumem::kernels
