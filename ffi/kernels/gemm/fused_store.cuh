// Takes a warp's part of a finished tile through a fused epilogue, one chunk at a time.
//
// Whole matrices arrive by TMA, two chunks ahead and the first two during the main loop. Other
// operands are read from global memory, where the caches serve the rows and columns that repeat.
// As with its stores, each warp has buffers and barriers of its own, and waits for no other.
#pragma once

#include "gemm/fused_arrays.cuh"
#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/fence.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/swizzle.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/warp.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

inline constexpr u32 kChunksAhead = 2;
inline constexpr u32 kMaxUnrolledOperations = 40;

template <class Config>
GPUMEM_CONSTEXPR u32 first_bias() {
  for (u32 i = Config::kTmaOperands; i != Config::kOperands; ++i) {
    if (Config::kForms[i].along_n && !Config::kForms[i].along_m && Config::kForms[i].bytes > 1)
      return i;
  }
  return Config::kOperands;
}

// Where TMA puts the chunks of the epilogue's whole matrices, in shared memory.
template <u32 Warps, u32 Matrices>
struct alignas(kSwizzleAtomBytes) MatrixBuffers {
  u8 chunks[Warps][kChunksAhead][Matrices][16 * kSwizzleRowBytes];
  Mbarrier landed[Warps][kChunksAhead];
};

template <u32 Warps>
struct MatrixBuffers<Warps, 0> {};

// The warp has `Slabs` runs of 16 rows, which start `SlabStride` apart, by `Columns` of each
// product. `Store` is a TmaChunkStore or the like. Whole warps call every method.
//
// The main loop can spare `SpareRegisters`. If they are enough, a bias waits in them.
template <class Config, class Store, u32 Warps, u32 Slabs, u32 SlabStride,
          u32 Columns = Config::kTileN / Config::kProducts, u32 SpareRegisters = 0>
class FusedStore {
 protected:
  using Chunk = typename Store::Chunk;
  static constexpr u32 kValues = Chunk::kValuesPerLane;
  static constexpr u32 kMatrices = Config::kTmaOperands;
  using Target = detail::TargetOf<kMatrices>;
  static constexpr u32 kChunks = Slabs * ceil_div(Columns, Chunk::kColumns);
  static_assert(Columns >= Chunk::kColumns, "a tile's rows are at least 128 bytes");
  static constexpr bool kEvenRows = Config::kResultAlignment > size_of(Config::kResultType);

  // A loop over the chunks keeps a long function's code small, but is slower, and needs registers
  // for a copy of the current chunk.
  static constexpr bool kLoops = Config::kOperations >
                                 kMaxUnrolledOperations&& Config::kProducts*(Slabs* Columns / 2 +
                                                                             kValues) <= 160;

  // The first operand that is one row of 16-bit or 32-bit numbers, or else the spare entry.
  static constexpr u32 kBias = first_bias<Config>();
  static constexpr u32 kBiasBytes = Config::kForms[kBias].bytes;
  static constexpr u32 kBiasWords = kValues / 2 * kBiasBytes / 4;  // For each chunk.
  static constexpr bool kHoldsBias = kBias < Config::kOperands && kEvenRows && !kLoops &&
                                     kChunks / Slabs * kBiasWords <= SpareRegisters;

 public:
  using Destination = FusedArrays<Config>;
  using Staging = Store::Staging;
  using Buffers = MatrixBuffers<Warps, kMatrices>;
  using Sums = float[Config::kProducts][kValues];

  GPUMEM_DEVICE FusedStore(const FusedArrays<Config>& arrays, u32 rows, u32 columns,
                           Staging& staging, Buffers& buffers, u32 first_row, u32 first_column = 0)
      : arrays_(arrays),
        store_(arrays.results[0], rows, columns, staging),
        buffers_(buffers),
        warp_(warp_index()),
        rows_(rows),
        columns_(columns),
        first_row_(first_row),
        first_column_(first_column) {
    if constexpr (kMatrices > 0) {
      if (lane_index() == 0) {
        for (Mbarrier& barrier : buffers_.landed[warp_]) barrier.init(1);
        fence_mbarrier_init<Target>();
        fence_async_view_proxy<Target>();
      }
      __syncwarp();
    }
  }

  // Where chunks do not divide a row, the last overlaps its neighbour with the same values.
  static GPUMEM_CONSTEXPR u32 column_of(u32 chunk) {
    const u32 column = chunk / Slabs * Chunk::kColumns;
    return column + Chunk::kColumns <= Columns ? column : Columns - Chunk::kColumns;
  }

  // Call before the main loop of each tile that it will store.
  GPUMEM_DEVICE void expect(const WorkTile& tile) {
#pragma unroll
    for (u32 chunk = 0; chunk < kChunksAhead; ++chunk) request(tile, chunk);
    if constexpr (kHoldsBias) load_bias(tile);
  }

  // `fetch(chunk, sums)` gets the sums of slab `chunk % Slabs`, from `column_of(chunk)` on.
  template <u32 Unroll = 1, class Fetch>
  GPUMEM_DEVICE void store_tile(const WorkTile& tile, Fetch fetch) {
#pragma unroll Unroll
    for (u32 chunk = 0; chunk < kChunks; ++chunk) {
      Sums sums;
      fetch(chunk, sums);
      if (is_inside(tile, chunk)) finish(tile, chunk, sums);
    }
  }

  // `slab(i)` points to slab i's accumulators, which hold one product after the other.
  GPUMEM_DEVICE void store_registers(const WorkTile& tile, auto slab) {
    store_tile<kLoops ? 1 : kChunks>(
        tile, [&](u32 chunk, Sums& sums) { select_chunk(sums, slab, chunk); });
  }

  // Call before exit. Every load that was started has been waited for.
  GPUMEM_DEVICE void drain() { store_.drain(); }

 protected:
  GPUMEM_DEVICE u32 row_in_tile(u32 chunk) const { return first_row_ + chunk % Slabs * SlabStride; }
  GPUMEM_DEVICE u32 column_in_tile(u32 chunk) const { return first_column_ + column_of(chunk); }

  GPUMEM_DEVICE bool is_inside(const WorkTile& tile, u32 chunk) const {
    return tile.m + row_in_tile(chunk) < rows_ && tile.n + column_in_tile(chunk) < columns_;
  }

  // Tries each chunk, because a run-time index would move the accumulators to local memory.
  template <u32 Index = 0, class Slab>
  static GPUMEM_DEVICE void select_chunk(Sums& sums, Slab slab, u32 chunk) {
    if (Index == 0 || chunk == Index) {
#pragma unroll
      for (u32 i = 0; i < Config::kProducts * kValues; ++i) {
        const u32 column = i / kValues * Columns + column_of(Index);
        sums[i / kValues][i % kValues] = slab(Index % Slabs)[column / 2 + i % kValues];
      }
    }
    if constexpr (Index + 1 < kChunks) select_chunk<Index + 1>(sums, slab, chunk);
  }

  GPUMEM_DEVICE void finish(const WorkTile& tile, u32 chunk, const Sums& sums) {
    u32 bits[Config::kOperands + 1][kValues];
    read_operands_from<kMatrices>(bits, tile, chunk);
    read_matrices(bits, chunk);
    Chunk rounded[Config::kResults];
    apply_epilogue<Config>(sums, bits, rounded);
    store_results(rounded, tile, chunk);
  }

  GPUMEM_DEVICE void read_matrices(u32 (&bits)[Config::kOperands + 1][kValues], u32 chunk) {
    if constexpr (kMatrices > 0) {
      const u32 slot = chunk % kChunksAhead;
      Mbarrier& landed = buffers_.landed[warp_][slot];
      landed.wait<Target>(parities_ >> slot & 1);
      parities_ ^= 1U << slot;
#pragma unroll
      for (u32 i = 0; i < kMatrices; ++i) read_shared(bits[i], buffers_.chunks[warp_][slot][i]);
    }
  }

  // The chunk's matrices have been used by now, so their buffers can be refilled.
  GPUMEM_DEVICE void store_results(const Chunk* rounded, const WorkTile& tile, u32 chunk) {
    request(tile, chunk + kChunksAhead);
#pragma unroll
    for (u32 j = 0; j != Config::kResults; ++j) {
      store_.store_to(arrays_.results[j], rounded[j], tile, row_in_tile(chunk),
                      column_in_tile(chunk));
    }
  }

  // A chunk that is inside the result is requested by the one `kChunksAhead` before it. That one is
  // inside too: with at most two slabs, it is in the same slab and no further right.
  GPUMEM_DEVICE void request(const WorkTile& tile, u32 chunk) {
    if constexpr (kMatrices > 0) {
      static_assert(kChunksAhead % Slabs == 0);
      if (chunk >= kChunks || !is_inside(tile, chunk)) return;
      // Every lane has read the buffer before TMA overwrites it.
      fence_async_view_proxy<Target>();
      __syncwarp();
      if (!elect_one_sync<Target>()) return;
      const u32 slot = chunk % kChunksAhead;
      buffers_.landed[warp_][slot].template arrive_and_expect_bytes<Target>(kMatrices *
                                                                            Chunk::kBytes);
      start_copies(tile, chunk, slot);
    }
  }

  template <u32 Index = 0>
  GPUMEM_DEVICE void start_copies(const WorkTile& tile, u32 chunk, u32 slot) {
    const MatrixCoords<Config::kForms[Index].batch_axes> coords(tile.n + column_in_tile(chunk),
                                                                tile.m + row_in_tile(chunk), tile);
    cp_async_bulk_tensor_shared_cluster_global(buffers_.chunks[warp_][slot][Index],
                                               *arrays_.operands[Index].map,
                                               buffers_.landed[warp_][slot], coords.values);
    if constexpr (Index + 1 < kMatrices) start_copies<Index + 1>(tile, chunk, slot);
  }

  // The reverse of Chunk::write_swizzled.
  static GPUMEM_DEVICE void read_shared(u32 (&bits)[kValues], const u8* rows) {
    const u32 lane = lane_index();
    const auto at = [rows](u32 row, u32 byte) {
      return rows + Swizzle128B::apply(row * kSwizzleRowBytes + byte);
    };
#pragma unroll
    for (u32 byte = 0; byte < kSwizzleRowBytes; byte += 32) {
      if constexpr (size_of(Config::kResultType) == 4) {
        load_bits<4, 2>(&bits[byte / 8], at(lane / 4, byte + lane % 4 * 8));
        load_bits<4, 2>(&bits[byte / 8 + 2], at(lane / 4 + 8, byte + lane % 4 * 8));
      } else {
        u32 pairs[4];
        load_matrix_x4(pairs, shared_address(at(lane % 16, byte + lane / 16 * 16)));
#pragma unroll
        for (u32 i = 0; i < 8; ++i) bits[byte / 4 + i] = pairs[i / 2] >> i % 2 * 16 & 0xFFFF;
      }
    }
  }

  template <u32 Index>
  GPUMEM_DEVICE void read_operands_from(u32 (&bits)[Config::kOperands + 1][kValues],
                                        const WorkTile& tile, u32 chunk) const {
    if constexpr (Index < Config::kOperands) {
      if constexpr (kHoldsBias && Index == kBias) {
        read_bias(bits[Index], chunk);
      } else {
        read_global<Index>(bits[Index], tile, chunk);
      }
      read_operands_from<Index + 1>(bits, tile, chunk);
    }
  }

  // Nothing uses these loads until the main loop has ended, so no chunk waits for them.
  GPUMEM_DEVICE void load_bias(const WorkTile& tile) {
    constexpr u32 kWordsPerPair = kBiasBytes / 2;
#pragma unroll
    for (u32 chunk = 0; chunk < kChunks; chunk += Slabs) {
      const u32 column = tile.n + column_in_tile(chunk) + lane_index() % 4 * 2;
      const u8* first = arrays_.operands[kBias].strided.at(tile, 0, u64{column} * kBiasBytes);
#pragma unroll
      for (u32 pair = 0; pair < kValues / 4; ++pair) {
        u32* words = &bias_[chunk / Slabs][pair * kWordsPerPair];
        words[0] = words[kWordsPerPair - 1] = 0;
        if (column + pair * 8 < columns_) {
          load_bits<4, kWordsPerPair>(words, first + u64{pair} * 8 * kBiasBytes);
        }
      }
    }
  }

  GPUMEM_DEVICE void read_bias(u32 (&bits)[kValues], u32 chunk) const {
    const u32* words = bias_[chunk / Slabs];
#pragma unroll
    for (u32 i = 0; i < kValues; ++i) {
      bits[i] = kBiasBytes == 4 ? words[i / 4 * 2 + i % 2] : words[i / 4] >> i % 2 * 16 & 0xFFFF;
    }
  }

  // Value i of a lane is in its row `i / 2 % 2` of two, and in column `i / 4 * 8 + i % 2` from its
  // first. What lies outside the result is never stored, so its bits do not matter.
  template <u32 Index>
  GPUMEM_DEVICE void read_global(u32 (&bits)[kValues], const WorkTile& tile, u32 chunk) const {
    constexpr OperandForm kForm = Config::kForms[Index];
    constexpr u32 kWidth = kForm.along_n && kEvenRows ? 2 : 1;
    const u32 first_row = tile.m + row_in_tile(chunk) + lane_index() / 4;
    const u32 first_column = tile.n + column_in_tile(chunk) + lane_index() % 4 * 2;
#pragma unroll
    for (u32 i = 0; i < kValues; ++i) {
      const u32 same = (kForm.along_m ? i & 2 : 0) + (kForm.along_n ? i & ~2U : 0);
      if (same != i) {
        bits[i] = bits[same];
      } else if (i % kWidth == 0) {
        const u32 row = kForm.along_m ? min(first_row + i / 2 % 2 * 8, rows_ - 1) : 0;
        const u32 step = i / 4 * 8 + i % 2;
        const u8* first = arrays_.operands[Index].strided.at(
            tile, row, kForm.along_n ? u64{first_column} * kForm.bytes : 0);
        bits[i] = bits[i + kWidth - 1] = 0;
        if (!kForm.along_n || first_column + step < columns_) {
          load_bits<kForm.bytes, kWidth>(&bits[i], first + u64{step} * kForm.bytes);
        }
      }
    }
  }

  const FusedArrays<Config>& arrays_;
  Store store_;
  Buffers& buffers_;
  u32 warp_;
  u32 rows_;
  u32 columns_;
  u32 first_row_;
  u32 first_column_;
  u32 parities_ = 0;  // A bit for each slot.
  u32 bias_[kChunks / Slabs][kHoldsBias ? kBiasWords : 1];
};

}  // namespace gpumem::kernels
