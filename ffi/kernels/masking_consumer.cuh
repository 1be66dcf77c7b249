// For a sum over only part of K: clears the rest from its first and last stages.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/fence.cuh"
#include "gpumem/operand_tile.cuh"
#include "gpumem/swizzle.cuh"
#include "gpumem/vector.cuh"
#include "gpumem/warp.cuh"
#include "ragged_scheduler.cuh"

namespace gpumem::kernels {

// Stands in for `Consumer` during one tile. All its warps, which start at 0, must take part.
template <class Consumer, class Stage>
class MaskingConsumer {
  static constexpr u32 kBlockK = Stage::A::kBlockK;
  static constexpr u32 kThreads = Consumer::kWarps * kWarpSize;

 public:
  static constexpr u32 kStages = Consumer::kStages;

  GPUMEM_DEVICE MaskingConsumer(Consumer& consumer, Stage* stages, Depth depth)
      : consumer_(consumer), stages_(stages), depth_(depth), k_(depth.begin / kBlockK * kBlockK) {}

  GPUMEM_DEVICE u32 acquire() {
    const u32 stage = consumer_.acquire();
    if (k_ < depth_.begin || k_ + kBlockK > depth_.end) {
      // Zeros in one operand would not do: the other may hold another group's NaN.
      clear_outside(stages_[stage].a);
      clear_outside(stages_[stage].b);
      fence_async_view_proxy<detail::TargetOf<kStages>>();
      sync_warps<1, Consumer::kWarps>();
    }
    k_ += kBlockK;
    return stage;
  }

  GPUMEM_DEVICE void release() { consumer_.release(); }

 private:
  template <class Tile>
  GPUMEM_DEVICE void clear_outside(Tile& tile) const {
    constexpr bool kIsKMajor = Tile::kOrder == Major::K;
    constexpr u32 kBytes = kIsKMajor ? size_of(Tile::kType) : 16;
#pragma unroll 2
    for (u32 byte = threadIdx.x * kBytes; byte < sizeof(Tile); byte += kThreads * kBytes) {
      const u32 k = k_ + byte / (kIsKMajor ? kBytes : kSwizzleRowBytes) % kBlockK;
      if (k >= depth_.begin && k < depth_.end) continue;
      *reinterpret_cast<Vector<u8, kBytes>*>(tile.rows[0] + Swizzle128B::apply(byte)) = {};
    }
  }

  Consumer& consumer_;
  Stage* stages_;
  Depth depth_;
  u32 k_;
};

}  // namespace gpumem::kernels
