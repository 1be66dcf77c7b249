#include "gpumem/bulk_copy.cuh"
#include "gpumem/distributed_shared.cuh"
#include "hopper_harness.cuh"

enum class Route : u8 { LOAD, STORE, STORE_ASYNC, BULK_COPY };

template <u32 Bytes, u32 Alignment>
struct alignas(Alignment) Value {
  u8 bytes[Bytes];
};

// Each thread passes a value to its twin in the next CTA.
template <class T>
GPUMEM_DEVICE void pass_on(Route route, Tile& tile, Landing& landing, u8* out) {
  const u32 next = (block_rank_in_cluster() + 1) % gridDim.x;
  const u32 previous = (block_rank_in_cluster() + gridDim.x - 1) % gridDim.x;
  const T* mine = reinterpret_cast<T*>(tile.bytes) + threadIdx.x;
  T* slot = reinterpret_cast<T*>(landing.tile.bytes) + threadIdx.x;
  const u32 bytes = blockDim.x * sizeof(T);

  landing.expect(route >= Route::STORE_ASYNC ? bytes : 0);
  cluster_sync();
  if (route == Route::LOAD) *slot = load_from_cta(mine, previous);
  if (route == Route::STORE) store_to_cta(slot, *mine, next);
  if constexpr (alignof(T) >= 4) {
    if (route == Route::STORE_ASYNC) store_async_to_cta(slot, *mine, landing.barrier, next);
  }
  if (route == Route::BULK_COPY && threadIdx.x == 0) {
    cp_async_bulk_shared_cluster_shared_cta(slot, mine, bytes, landing.barrier, next);
  }
  __syncwarp();
  // The asynchronous routes rely on the mbarrier alone.
  if (route < Route::STORE_ASYNC) cluster_sync();
  landing.write_to(out + blockIdx.x * kTileBytes);
  __syncwarp();
  cluster_sync();
}

__global__ void pass_round(Route route, u32 size, u32 alignment, const u8* x, u8* out) {
  __shared__ Tile tile;
  __shared__ Landing landing;
  stage(tile, x + blockIdx.x * blockDim.x * size, blockDim.x * size);
  const auto run_if_asked = [&]<u32 Bytes, u32 Alignment>(Value<Bytes, Alignment>) {
    if (size == Bytes && alignment == Alignment) {
      pass_on<Value<Bytes, Alignment>>(route, tile, landing, out);
    }
  };
  run_if_asked(Value<3, 1>{});
  run_if_asked(Value<2, 2>{});
  run_if_asked(Value<12, 4>{});
  run_if_asked(Value<8, 8>{});
  run_if_asked(Value<32, 16>{});
}
