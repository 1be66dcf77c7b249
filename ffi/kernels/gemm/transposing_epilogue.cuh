// Stores the tiles of fine_height.cuh, whose sums are transposed, as rows of a 16-bit result.
//
// A warp holds only 16 columns, and TMA is quick only with rows of 64. So a warpgroup fills each
// buffer together, and then each of its warps stores a quarter of the rows.
#pragma once

#include "gemm/fine_height.cuh"
#include "gemm/hopper_parts.cuh"
#include "gpumem/bulk_group.cuh"
#include "gpumem/common.cuh"
#include "gpumem/fence.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/swizzle.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/tile_store.cuh"
#include "gpumem/warp.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

template <class Config>
class TransposingEpilogue {
  using Consumers = HopperConsumers<Config>;
  using Chunk = ResultChunk<Config::kResultType>;
  static constexpr u32 kBufferRows = kWarpsPerWarpgroup * kHeightStep;
  static constexpr u32 kBuffers = Config::kStagingBuffers;
  static_assert(size_of(Config::kResultType) == 2, "stmatrix transposes only 16-bit elements");
  static_assert(Config::kBoxRowsC == kHeightStep,
                "the host would launch this kernel with the wrong sizes");

  struct alignas(kSwizzleAtomBytes) Buffer {
    u8 bytes[kBufferRows * kSwizzleRowBytes];
  };

 public:
  using Destination = TensorMap;
  struct Staging {};
  struct Buffers {
    Buffer of_warpgroup[Config::kConsumers][kBuffers];
  };

  GPUMEM_DEVICE TransposingEpilogue(const TensorMap& c, const GemmShape& shape,
                                    Staging& /*staging*/, Buffers& buffers, u32 warp)
      : map_(c),
        rows_(shape.n),
        columns_(shape.m),
        buffers_(buffers.of_warpgroup[warp / kWarpsPerWarpgroup]),
        warp_(warp) {}

  static GPUMEM_DEVICE void prefetch_maps(const TensorMap& c) { prefetch_tensor_map(c); }
  GPUMEM_DEVICE void expect(const WorkTile& /*tile*/) {}
  GPUMEM_DEVICE void step() {}
  GPUMEM_DEVICE void drain() { cp_async_bulk_wait_group_read<0>(); }

  GPUMEM_DEVICE void take(const Consumers::Accumulators& sums, const auto& tile) {
#pragma unroll
    for (u32 row = 0; row < Config::kTileN; row += kBufferRows) {
      if (row >= tile.height) break;
#pragma unroll
      for (u32 slab = 0; slab < Consumers::kSlabs; ++slab) {
        Buffer& buffer = buffers_[next_];
        next_ = next_ + 1 == kBuffers ? 0 : next_ + 1;
        write(buffer, &sums[slab].values[row / 2]);
        // Past the barrier, no warp's store still reads the buffer that comes next.
        cp_async_bulk_wait_group_read<kBuffers - 2>();
        sync_warpgroup();
        send(buffer, tile, row, tile.m + Consumers::first_row(warp_) + slab * kWgmmaM);
      }
    }
  }

 private:
  GPUMEM_DEVICE void write(Buffer& buffer, const float* values) const {
    const u32 lane = lane_index();
    const u32 byte = warp_ % kWarpsPerWarpgroup * 32 + lane / 8 % 2 * 16;
#pragma unroll
    for (u32 first = 0; first < kBufferRows; first += 16) {
      const float* sixteen = values + first / 2;
      const u32 row = first + lane / 16 * 8 + lane % 8;
      store_matrix_x4<true>(buffer.bytes + Swizzle128B::apply(row * kSwizzleRowBytes + byte),
                            Chunk::word_from(sixteen), Chunk::word_from(sixteen + 2),
                            Chunk::word_from(sixteen + 4), Chunk::word_from(sixteen + 6));
    }
    fence_async_view_proxy();
  }

  GPUMEM_DEVICE void sync_warpgroup() const {
    if (warp_ < kWarpsPerWarpgroup) {
      sync_warps<1, kWarpsPerWarpgroup>();
    } else {
      sync_warps<2, kWarpsPerWarpgroup>();
    }
  }

  // A warp with nothing to store commits a group too, so that each group stands for one buffer.
  GPUMEM_DEVICE void send(const Buffer& buffer, const FineTile& tile, u32 first, u32 column) const {
    const u32 in_buffer = warp_ % kWarpsPerWarpgroup * kHeightStep;
    const u32 row = first + in_buffer;
    const bool is_own = row >= tile.repeated && row < tile.height;
    if (elect_one_sync()) {
      if (is_own && tile.n + row < rows_ && column < columns_) {
        const MatrixCoords<(1U << Config::kBatchRank) - 1> coords(column, tile.n + row, tile);
        cp_async_bulk_tensor_global_shared_cta<Config::kEvictionC>(
            buffer.bytes + in_buffer * kSwizzleRowBytes, map_, coords.values);
      }
      cp_async_bulk_commit_group();
    }
    __syncwarp();
  }

  const TensorMap& map_;
  u32 rows_;
  u32 columns_;
  Buffer* buffers_;
  u32 warp_;
  u32 next_ = 0;
};

}  // namespace gpumem::kernels
