// The float32 scales of fp8 operands, which travel through the pipeline beside the blocks of K that
// they belong to.
//
// One warp copies them by cp.async, which unlike TMA takes any strides and any first row. A second
// waits for them to land, notes whether any is extreme, and only then lets the stage fill. So the
// first never waits for a copy, and the consumers, which have no time to spare, read just one word.
#pragma once

#include "gpumem/async_copy.cuh"
#include "gpumem/common.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/ring_cursor.cuh"
#include "gpumem/warp.cuh"

namespace gpumem::kernels {

// An operand's row r has the scales of row `r >> row_shift` here. Strides count elements.
struct ScaleSource {
  const float* data;
  u32 row_shift;
  u32 last_row;
  u32 row_stride;
  u32 k_stride;
  u32 batch_stride;
};

struct ScaleSources {
  ScaleSource a;
  ScaleSource b;
};

// One stage's scales of one operand: one for every `Step` of its `Extent` rows.
template <u32 Extent, u32 Step>
struct ScaleTile {
  static constexpr u32 kStep = Step;
  static constexpr u32 kCount = Extent / Step;
  static constexpr u32 kPerLane = ceil_div(kCount, kWarpSize);
  static_assert(Extent % Step == 0, "a tile holds whole runs of rows that share a scale");

  GPUMEM_DEVICE float of_row(u32 row) const { return values[row / Step]; }

  // Whether this lane's share has a scale beyond 2^-63 or 2^63, other than zero. The product of any
  // two others is a normal float, zero or NaN.
  GPUMEM_DEVICE bool lane_sees_extreme() const {
    // This orders floats by magnitude, but puts zero last.
    const auto rank = [](float x) { return __float_as_uint(x) * 2 - 1; };
    float largest = 0;
    u32 lowest_rank = rank(0);
#pragma unroll
    for (u32 i = 0; i < kPerLane; ++i) {
      const float scale = values[(i * kWarpSize + lane_index()) % kCount];
      largest = fmaxf(largest, fabsf(scale));
      lowest_rank = min(lowest_rank, rank(scale));
    }
    return largest > 0x1p63F || lowest_rank < rank(0x1p-63F);
  }

  // Loads the scales for one tile of the result. The whole warp calls every method.
  class Loader {
   public:
    // Rows past the operand's last are never stored, so any scale will do for them.
    GPUMEM_DEVICE Loader(const ScaleSource& source, u32 batch, u32 first_row) : source_(source) {
#pragma unroll
      for (u32 i = 0; i < kPerLane; ++i) {
        const u32 row = (first_row + (i * kWarpSize + lane_index()) * Step) >> source.row_shift;
        starts_[i] = batch * source.batch_stride + min(row, source.last_row) * source.row_stride;
      }
    }

    GPUMEM_DEVICE void load(ScaleTile& tile, u32 k_block, bool as_zeros) const {
      const float* block = source_.data + u64{k_block} * source_.k_stride;
#pragma unroll
      for (u32 i = 0; i < kPerLane; ++i) {
        const u32 place = i * kWarpSize + lane_index();
        if (kCount % kWarpSize != 0 && place >= kCount) break;
        async_copy<sizeof(float)>(&tile.values[place], block + starts_[i],
                                  as_zeros ? 0 : sizeof(float));
      }
    }

   private:
    const ScaleSource& source_;
    u32 starts_[kPerLane];
  };

  alignas(8) float values[kCount];
};

// A `Step` of 0 means that the epilogue applies the scales.
template <u32 Extent>
struct ScaleTile<Extent, 0> {
  static constexpr u32 kStep = 0;

  GPUMEM_DEVICE float of_row(u32 /*row*/) const { return 1; }
};

// Both operands' scales for every stage, in shared memory.
template <class Config>
struct BlockScales {
  using A = ScaleTile<Config::kTileM, Config::kScaleStepA>;
  using B = ScaleTile<Config::kTileN, Config::kScaleStepB>;

  static constexpr u32 kWarps = 2;

  // One thread calls this, before the pipeline's init(), whose fence covers these barriers too.
  GPUMEM_DEVICE void init() {
    for (Mbarrier& barrier : landed_) barrier.init(kWarpSize);
  }

  // `warp` counts from 0, and those from `kWarps` on have nothing to do.
  template <class Ring>
  GPUMEM_DEVICE void produce(u32 warp, Ring& pipeline, const auto& scheduler,
                             const ScaleSources& sources, const auto& shape) {
    typename Ring::Producer producer(pipeline);
    if (warp == 0) copy(producer, scheduler, sources, shape);
    if (warp == 1) inspect(producer, scheduler, shape);
  }

  A a[Config::kStages];
  B b[Config::kStages];
  // How many of a tile's last blocks the fast loop must leave, once it meets this stage: none, or
  // all if the stage has an extreme scale.
  u32 careful_blocks[Config::kStages];

 private:
  static constexpr u32 kAllBlocks = 1U << 30;

  // No stage fills without both this and `inspect`, so neither can miss a phase of its barrier.
  template <class Operands = Config::Operands>
  GPUMEM_DEVICE void copy(auto& producer, const auto& scheduler, const ScaleSources& sources,
                          const Operands::Shape& shape) {
    scheduler.for_each_tile([&](const Operands::Tile& tile) {
      // Rows that are in no group have no weights, and their own scales may be NaN.
      bool has_no_group = false;
      if constexpr (Config::kRaggedRows) has_no_group = tile.k_begin > 0;
      const u32 batch = has_no_group ? 0 : tile.batch[0];
      const typename A::Loader of_a(sources.a, batch, tile.m);
      const typename B::Loader of_b(sources.b, batch, tile.n);
#pragma unroll 1
      for (u32 k_block = 0; k_block < Operands::k_blocks(shape, tile); ++k_block) {
        const u32 stage = producer.acquire();
        of_a.load(a[stage], k_block, has_no_group);
        of_b.load(b[stage], k_block, has_no_group);
        detail::arrive_after_async_copies(landed_[stage].address());
      }
    });
    producer.drain();
  }

  template <class Operands = Config::Operands>
  GPUMEM_DEVICE void inspect(auto& producer, const auto& scheduler, const Operands::Shape& shape) {
    RingCursor<Config::kStages> next;
    scheduler.for_each_tile([&](const Operands::Tile& tile) {
#pragma unroll 1
      for (u32 k_block = 0; k_block < Operands::k_blocks(shape, tile); ++k_block) {
        const u32 stage = next.stage;
        landed_[stage].wait(next.parity);
        next.advance();
        // Scales that are deferred may be of any size.
        const bool in_a = !Config::kDefersA && a[stage].lane_sees_extreme();
        const bool in_b = !Config::kDefersB && b[stage].lane_sees_extreme();
        const bool has_extreme = __ballot_sync(~0U, in_a || in_b) != 0;
        __syncwarp();
        if (elect_one_sync()) {
          careful_blocks[stage] = has_extreme ? kAllBlocks : 0;
          producer.full(stage).arrive();
        }
      }
    });
  }

  Mbarrier landed_[Config::kStages];
};

}  // namespace gpumem::kernels
