// The test defines kCtaGroup.
#include "gpumem/cluster.cuh"
#include "gpumem/tmem.cuh"
#include "gpumem/tmem_allocation.cuh"
#include "gpumem/warp.cuh"
#include "harness.cuh"

constexpr u32 kAllocated = 64;
constexpr u32 kColumns = 32;
constexpr u32 kThreads = kWarpgroupSize;

// Each of these covers kColumns columns.
template <class Body>
GPUMEM_DEVICE void with_shape(u32 bits, Body body) {
  if (bits == 32) body.template operator()<TmemShape{32, 32, 32}>();
  if (bits == 64) body.template operator()<TmemShape{16, 64, 16}>();
  if (bits == 128) body.template operator()<TmemShape{16, 128, 8}>();
  if (bits == 256) body.template operator()<TmemShape{16, 256, 4}>();
}

GPUMEM_DEVICE void hand_over() {
  tcgen05_fence_before_thread_sync();
  __syncwarp();
  cluster_sync();
  tcgen05_fence_after_thread_sync();
}

// One warpgroup stores 32 values for each thread, and another loads them back in another shape.
// With 16 data paths, a thread's first 16 values are the upper fragment and the rest the lower.
__global__ void through_tmem(u32 store_bits, u32 load_bits, const u32* x, u32* out) {
  __shared__ TmemAddress base;
  const u32 warp = warp_index();
  cluster_sync();
  if (warp == 0) {
    tcgen05_alloc<kAllocated, kCtaGroup>(base);
    tcgen05_relinquish_alloc_permit<kCtaGroup>();
  }
  hand_over();

  const u32 first_lane = warp % kWarpsPerWarpgroup * kWarpSize;
  const TmemAddress mine = TmemAddress::at(first_lane, kAllocated - kColumns) + base.addr;
  const u32 values = (blockIdx.x * kThreads + threadIdx.x % kThreads) * kColumns;
  if (warp < kWarpsPerWarpgroup) {
    with_shape(store_bits, [&]<TmemShape Shape>() {
      const auto* fragments = reinterpret_cast<const Vector<u32, Shape.width()>*>(x + values);
      mine.store_upper<u32, Shape>(fragments[0]);
      if constexpr (Shape.data_paths == 16) mine.store_lower<u32, Shape>(fragments[1]);
      TmemAddress::wait_store();
    });
  }
  hand_over();

  if (warp >= kWarpsPerWarpgroup) {
    with_shape(load_bits, [&]<TmemShape Shape>() {
      auto* fragments = reinterpret_cast<Vector<u32, Shape.width()>*>(out + values);
      const auto upper = mine.load_upper<u32, Shape>();
      TmemAddress::wait_load();
      fragments[0] = upper;
      if constexpr (Shape.data_paths == 16) {
        const auto lower = mine.load_lower<u32, Shape>();
        TmemAddress::wait_load();
        fragments[1] = lower;
      }
    });
  }
  hand_over();
  if (warp == 0) tcgen05_dealloc<kAllocated, kCtaGroup>(base);
}

// Each thread of a warpgroup stores 8 halves in its own lane, and loads them back, first as halves
// and then as the 8 columns that they started in. Those held `before`.
__global__ void halves_through_tmem(bool pack, const Vector<u16, 8>* x,
                                    const Vector<u32, 8>* before, Vector<u16, 8>* halves,
                                    Vector<u32, 8>* columns) {
  constexpr TmemShape kEightColumns{32, 32, 8};
  __shared__ TmemAddress base;
  if (warp_index() == 0) {
    tcgen05_alloc<kAllocated, kCtaGroup>(base);
    tcgen05_relinquish_alloc_permit<kCtaGroup>();
  }
  hand_over();

  const TmemAddress mine = TmemAddress::at(warp_index() * kWarpSize, 0) + base.addr;
  mine.store_upper<u32, kEightColumns>(before[threadIdx.x]);
  TmemAddress::wait_store();
  with_constant<false, true>(pack, [&]<bool Pack>() {
    constexpr TmemShape kShape{32, 32, 4, Pack};
    mine.store_upper<u16, kShape>(x[threadIdx.x]);
    TmemAddress::wait_store();
    const auto as_halves = mine.load_upper<u16, kShape>();
    const auto as_columns = mine.load_upper<u32, kEightColumns>();
    TmemAddress::wait_load();
    halves[threadIdx.x] = as_halves;
    columns[threadIdx.x] = as_columns;
  });
  hand_over();
  if (warp_index() == 0) tcgen05_dealloc<kAllocated, kCtaGroup>(base);
}
