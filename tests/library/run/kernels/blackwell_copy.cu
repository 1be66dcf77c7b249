#include "gpumem/tensor_copy.cuh"
#include "hopper_harness.cuh"

__global__ void gather_rows(u32 eviction, const __grid_constant__ TensorMap x, i32 column,
                            const i32* rows, u32 bytes, u8* out) {
  __shared__ Landing landing;
  landing.expect(bytes);
  if (threadIdx.x < 2) {
    with_eviction(eviction, [&]<CacheEviction Eviction>() {
      cp_async_bulk_tensor_2d_gather4<Eviction>(landing.tile.bytes + threadIdx.x * bytes / 2, x,
                                                landing.barrier, column,
                                                first<4>(rows + 4 * threadIdx.x));
    });
  }
  landing.write_to(out);
}

// In a cluster of two pairs, block i needs box i, or with `multicast` box i % 2 from the first
// pair. Only the leaders expect any bytes.
__global__ void load_for_pairs(bool im2col, bool multicast, const __grid_constant__ TensorMap x,
                               u32 bytes, u8* out) {
  __shared__ Landing landing;
  const u32 rank = block_rank_in_cluster();
  landing.expect(rank % 2 == 0 ? 2 * bytes : 0);
  cluster_sync();
  if (threadIdx.x == 0 && (!multicast || rank < 2)) {
    u8* tile = landing.tile.bytes;
    Mbarrier& barrier = landing.barrier;
    const i32 at[] = {0, 0, static_cast<i32>(rank)};
    const u16 mask = 0b0101 << rank;
    if (im2col && multicast) {
      cp_async_bulk_tensor_shared_cluster_global_im2col_multicast<EVICT_NORMAL, 2>(tile, x, barrier,
                                                                                   at, {0}, mask);
    } else if (im2col) {
      cp_async_bulk_tensor_shared_cluster_global_im2col<EVICT_NORMAL, 2>(tile, x, barrier, at, {0});
    } else if (multicast) {
      cp_async_bulk_tensor_shared_cluster_global_multicast<EVICT_NORMAL, 2>(tile, x, barrier, at,
                                                                            mask);
    } else {
      cp_async_bulk_tensor_shared_cluster_global<EVICT_NORMAL, 2>(tile, x, barrier, at);
    }
  }
  const bool landed = completes(landing.barrier);
  __syncwarp();
  // This is how a pair's second block learns that its tile has landed.
  cluster_sync();
  if (landed) landing.tile.write_to(out + blockIdx.x * kTileBytes);
}
