// The forms of tcgen05 that the device library does not emit. The test defines kCtaGroup.
#include "gpumem/cluster.cuh"
#include "gpumem/fence.cuh"
#include "gpumem/tcgen05.cuh"
#include "gpumem/tmem_allocation.cuh"
#include "gpumem/warp.cuh"
#include "harness.cuh"

constexpr u32 kColumns = 64;
using Lane = Vector<u32, kColumns>;

GPUMEM_DEVICE void hand_over() {
  fence_async_view_proxy();
  tcgen05_fence_before_thread_sync();
  __syncwarp();
  cluster_sync();
  tcgen05_fence_after_thread_sync();
}

// Fills tensor memory from `cells`, runs body(its address, the warp's own), and writes it back.
template <class Body>
GPUMEM_DEVICE void with_cells(Lane* cells, Body body) {
  constexpr TmemShape kWholeLane{32, 32, kColumns};
  __shared__ TmemAddress base;
  cluster_sync();
  if (warp_index() == 0) tcgen05_alloc<kColumns, kCtaGroup>(base);
  hand_over();
  const TmemAddress mine = TmemAddress::at(warp_index() * kWarpSize, 0) + base.addr;
  Lane& lane = cells[blockIdx.x * kTmemLanes + threadIdx.x];
  mine.store_upper<u32, kWholeLane>(lane);
  TmemAddress::wait_store();
  hand_over();

  body(base.addr, mine.addr);
  hand_over();
  const Lane loaded = mine.load_upper<u32, kWholeLane>();
  TmemAddress::wait_load();
  lane = loaded;
  hand_over();
  if (warp_index() == 0) tcgen05_dealloc<kColumns, kCtaGroup>(base);
}

enum Form : u32 { kF16, kTf32, kFp8, kAInTensorMemory, kScaledAndMasked };

#define MMA(kind, a_operand, rest)                                                               \
  asm volatile("tcgen05.mma.cta_group::%0.kind::" kind " [%1], " a_operand ", %3, %4, " rest ";" \
               :                                                                                 \
               : "n"(kCtaGroup), "r"(base + d), "l"(a + start), "l"(b + start), "r"(product),    \
                 "r"(base + d + kColumns / 2), "r"(0U), "r"(0x8000'0005U)                        \
               : "memory")

// Adds one product to the matrix at `d`. The descriptors' addresses count from each CTA's image.
__global__ void multiply(u32 form, u32 product, u32 d, const u64* descriptors,
                         const Vector<u32, 4>* images, Lane* cells) {
  constexpr u32 kPieces = kTileBytes / sizeof(*images);
  __shared__ alignas(1024) Vector<u32, 4> image[kPieces];
  __shared__ Mbarrier finished;
  for (u32 i = threadIdx.x; i < kPieces; i += kWarpgroupSize) {
    image[i] = images[blockIdx.x * kPieces + i];
  }
  if (threadIdx.x == 0) finished.init(1);
  __syncwarp();

  with_cells(cells, [&](u32 base, u32 /*mine*/) {
    if (blockIdx.x == 0 && threadIdx.x == 0) {
      const u64 a = descriptors[0], b = descriptors[1], start = shared_address(image) >> 4;
      if (form == kF16) MMA("f16", "%2", "1");
      if (form == kTf32) MMA("tf32", "%2", "1");
      if (form == kFp8) MMA("f8f6f4", "%2", "1");
      if (form == kAInTensorMemory) MMA("f16", "[%5]", "1");
      if constexpr (kCtaGroup == 1) {
        if (form == kScaledAndMasked) MMA("f16", "%2", "{%6, %6, %6, %7}, 1, 2");
      } else {
        if (form == kScaledAndMasked) MMA("f16", "%2", "{%6, %6, %6, %6, %6, %6, %6, %7}, 1, 2");
      }
      tcgen05_commit_multicast<kCtaGroup>(finished, (1U << kCtaGroup) - 1);
    }
    finished.wait(0);
    tcgen05_fence_after_thread_sync();
  });
}

// Loads two registers from a warp's upper lanes, and stores them, swapped, in its lower lanes.
__global__ void move_by_half_warps(bool pack, Lane* cells) {
  with_cells(cells, [&](u32 /*base*/, u32 mine) {
    with_constant<false, true>(pack, [&]<bool Pack>() {
      u32 first, second;
      asm volatile("tcgen05.ld.sync.aligned.16x32bx2.x2%2.b32 {%0, %1}, [%3], 8;"
                   : "=r"(first), "=r"(second)
                   : GPUMEM_TEXT(detail::only_if(Pack, ".pack::16b")), "r"(mine));
      TmemAddress::wait_load();
      asm volatile("tcgen05.st.sync.aligned.16x32bx2.x2%2.b32 [%3], 20, {%1, %0};"
                   :
                   : "r"(first), "r"(second), GPUMEM_TEXT(detail::only_if(Pack, ".unpack::16b")),
                     "r"(mine + TMEM_LOWER_ROW_OFFSET));
      TmemAddress::wait_store();
    });
  });
}
