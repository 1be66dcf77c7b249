// Moves a warp's result fragments to global memory, through swizzled staging and TMA.
#pragma once

#include "gpumem/bulk_group.cuh"
#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/detail/expect_map.cuh"
#include "gpumem/fence.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/swizzle.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/warp.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem {

// 16 rows by 128 bytes of the result, in one warp's registers, laid out like an accumulator.
template <Dtype Type>
struct ResultChunk {
  static_assert(Type <= Dtype::F32, "a result is BF16, F16 or F32");
  static constexpr u32 kRows = 16;
  static constexpr u32 kColumns = kSwizzleRowBytes / size_of(Type);
  static constexpr u32 kBytes = kRows * kSwizzleRowBytes;
  static constexpr u32 kValuesPerLane = kRows * kColumns / kWarpSize;
  static constexpr u32 kWords = kBytes / kWarpSize / sizeof(u32);

  // Rounds kValuesPerLane consecutive accumulator values to nearest even.
  static GPUMEM_DEVICE ResultChunk from(const float* values) {
    ResultChunk chunk;
#pragma unroll
    for (u32 i = 0; i < kWords; ++i, values += kValuesPerLane / kWords) {
      chunk.words[i] = word_from(values);
    }
    return chunk;
  }

  // The same, for as many values as one word holds.
  static GPUMEM_DEVICE u32 word_from(const float* values) {
    u32 word = __float_as_uint(values[0]);
    if constexpr (Type == Dtype::BF16) {
      asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(values[0]), "f"(values[1]));
    } else if constexpr (Type == Dtype::F16) {
      asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(values[0]), "f"(values[1]));
    }
    return word;
  }

  // Writes the chunk as 16 swizzled rows. The whole warp calls it. stmatrix needs sm_90.
  template <bool WithStmatrix = true>
  GPUMEM_DEVICE void write_swizzled(u8* rows) const {
    const u32 lane = lane_index();
    const auto at = [rows](u32 row, u32 byte) {
      return rows + Swizzle128B::apply(row * kSwizzleRowBytes + byte);
    };
    // Four words make 16 rows of 32 bytes.
#pragma unroll
    for (u32 i = 0; i < kWords; i += 4) {
      const u32 byte = i * 8;
      if constexpr (size_of(Type) == 4) {
        store_shared_pair(at(lane / 4, byte + lane % 4 * 8), words[i], words[i + 1]);
        store_shared_pair(at(lane / 4 + 8, byte + lane % 4 * 8), words[i + 2], words[i + 3]);
      } else if constexpr (WithStmatrix) {
        store_matrix_x4<false, detail::TargetOf<Type>>(at(lane % 16, byte + lane / 16 * 16),
                                                       words[i], words[i + 1], words[i + 2],
                                                       words[i + 3]);
      } else {
#pragma unroll
        for (u32 j = 0; j < 4; ++j) {
          store_shared_word(at(lane / 4 + j % 2 * 8, byte + j / 2 * 16 + lane % 4 * 4),
                            words[i + j]);
        }
      }
    }
  }

  u32 words[kWords];
};

// Each warp owns its staging buffers and issues its own stores, so no warp waits for another.
//
// The tensor map has a 128-byte swizzle and a box of one chunk.
template <Dtype Type, u32 Buffers, u32 BatchAxes,
          CacheEviction Eviction = CacheEviction::EVICT_NORMAL>
class TmaChunkStore {
 public:
  using Chunk = ResultChunk<Type>;
  using Destination = TensorMap;
  static constexpr bool kByTma = true;

  // One per warp, in shared memory.
  struct alignas(kSwizzleAtomBytes) Staging {
    u8 buffers[Buffers][Chunk::kBytes];
  };

  GPUMEM_DEVICE TmaChunkStore(const TensorMap& map, u32 rows, u32 columns, Staging& staging)
      : map_(map), rows_(rows), columns_(columns), staging_(staging) {
    expect(map);
  }

  // Starts storing `chunk` at (`row`, `column`) of `tile`. The whole warp calls it.
  GPUMEM_DEVICE void store(const Chunk& chunk, const WorkTile& tile, u32 row, u32 column) {
    store_to(map_, chunk, tile, row, column);
  }

  // The same, for another array of that shape.
  GPUMEM_DEVICE void store_to(const TensorMap& map, const Chunk& chunk, const WorkTile& tile,
                              u32 row, u32 column) {
    expect(map);
    row += tile.m;
    column += tile.n;
    // TMA would clip such a chunk, but its coordinates need not fit a signed integer.
    if (row >= rows_ || column >= columns_) return;

    send(map, stage(chunk), tile, row, column);
  }

  // Call before exit: the staging memory must outlive the stores' reads.
  GPUMEM_DEVICE void drain() { cp_async_bulk_wait_group_read<0>(); }

 protected:
  // Writes `chunk` to the next buffer, for any lane or TMA to read.
  GPUMEM_DEVICE const u8* stage(const Chunk& chunk) {
    u8* buffer = staging_.buffers[next_];
    next_ = (next_ + 1) % Buffers;
    // Only the elected lane has stores to wait for; the others pass straight through.
    cp_async_bulk_wait_group_read<Buffers - 1>();
    __syncwarp();
    chunk.write_swizzled(buffer);
    fence_async_view_proxy();
    __syncwarp();
    return buffer;
  }

  static GPUMEM_DEVICE void send(const TensorMap& map, const u8* buffer, const WorkTile& tile,
                                 u32 row, u32 column) {
    if (elect_one_sync()) {
      cp_async_bulk_tensor_global_shared_cta<Eviction>(
          buffer, map, MatrixCoords<BatchAxes>(column, row, tile).values);
      cp_async_bulk_commit_group();
    }
  }

 private:
  static GPUMEM_DEVICE void expect(const TensorMap& map) {
    detail::expect_map<"TmaChunkStore", Type, MatrixCoords<BatchAxes>::kRank, Chunk::kRows,
                       kSwizzleRowBytes>(map);
  }

  const TensorMap& map_;
  u32 rows_;
  u32 columns_;
  Staging& staging_;
  u32 next_ = 0;
};

}  // namespace gpumem
