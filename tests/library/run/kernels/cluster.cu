#include "gpumem/tensor_copy.cuh"
#include "gpumem/warp.cuh"
#include "hopper_harness.cuh"

__global__ void ranks(u32* out) {
  out[blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z)] = block_rank_in_cluster();
}

enum class Meeting : u8 { SYNC, ARRIVE_THEN_WAIT, SYNC_RELAXED, ARRIVE_RELAXED_THEN_WAIT };

// Each block posts its row of `x`, and after the barrier reads the next block's.
__global__ void pass_round(Meeting meeting, const u32* x, u32* mailboxes, u32* out) {
  using enum Meeting;
  const u32 mine = blockIdx.x * blockDim.x + threadIdx.x;
  fall_behind(block_rank_in_cluster());
  mailboxes[mine] = x[mine];
  // A relaxed arrival publishes nothing by itself.
  if (meeting >= SYNC_RELAXED) __threadfence();
  if (meeting == SYNC) cluster_sync();
  if (meeting == SYNC_RELAXED) cluster_sync_relaxed();
  if (meeting == ARRIVE_THEN_WAIT) cluster_arrive();
  if (meeting == ARRIVE_RELAXED_THEN_WAIT) cluster_arrive_relaxed();
  if (meeting == ARRIVE_THEN_WAIT || meeting == ARRIVE_RELAXED_THEN_WAIT) cluster_wait();
  out[mine] = mailboxes[(mine + blockDim.x) % (gridDim.x * blockDim.x)];
}

// Block 0 multicasts into tiles and barriers that the others set up late, with ordinary stores.
// The fences alone order the two, since the barrier between them is relaxed.
__global__ void multicast_after_relaxed_barrier(const __grid_constant__ TensorMap x, u32 bytes,
                                                u8* out) {
  __shared__ Landing landing;
  fall_behind(block_rank_in_cluster());
  landing.tile.poison();
  if (threadIdx.x == 0) {
    landing.barrier.init(1);
    fence_mbarrier_init();
  }
  __syncwarp();
  cluster_sync_release();
  cluster_sync_relaxed();
  cluster_sync_acquire();
  if (threadIdx.x == 0) {
    landing.barrier.arrive_and_expect_bytes(bytes);
    if (block_rank_in_cluster() == 0) {
      cp_async_bulk_tensor_shared_cluster_global_multicast(landing.tile.bytes, x, landing.barrier,
                                                           {0, 0}, (1U << gridDim.x) - 1);
    }
  }
  const bool landed = completes(landing.barrier);
  __syncwarp();
  cluster_sync();
  if (landed) landing.tile.write_to(out + blockIdx.x * kTileBytes);
}

// Each block's barrier counts one arrival of its own, and one from each other block.
__global__ void arrive_everywhere(u32* complete) {
  __shared__ Mbarrier barrier;
  const u32 rank = block_rank_in_cluster();
  if (threadIdx.x == 0) {
    barrier.init(gridDim.x);
    fence_mbarrier_init();
  }
  __syncwarp();
  cluster_sync_relaxed();
  if (threadIdx.x == 0) {
    barrier.arrive();
    complete[2 * rank] = barrier.try_wait(0);
  }
  __syncwarp();
  cluster_sync();
  if (threadIdx.x < gridDim.x && threadIdx.x != rank) barrier.arrive_in_cta(threadIdx.x);
  __syncwarp();
  if (threadIdx.x == 0) complete[2 * rank + 1] = completes(barrier);
  __syncwarp();
  cluster_sync();
}

// Each warp holds two elections, and records each as a mask of the lanes that won.
__global__ void elect(u32 mask, u32* winners) {
  for (u32 i = 0; i < 2; ++i) {
    bool won = false;
    if (mask == ~0U) {
      won = elect_one_sync();
    } else if ((mask >> lane_index() & 1) != 0) {
      won = elect_one_sync_with_mask(mask);
    }
    const u32 lanes = __ballot_sync(~0U, won);
    if (lane_index() == 0) winners[threadIdx.x / kWarpSize * 2 + i] = lanes;
  }
}
