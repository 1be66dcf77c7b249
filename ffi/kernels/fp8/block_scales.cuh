// The float32 scales of fp8 operands, which travel through the pipeline beside the blocks of K that
// they belong to.
//
// One warp copies them by cp.async, which unlike TMA takes any strides and any first row.
#pragma once

#include "gpumem/async_copy.cuh"
#include "gpumem/common.cuh"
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
  static_assert(Extent % Step == 0, "a tile holds whole runs of rows that share a scale");

  GPUMEM_DEVICE float of_row(u32 row) const { return values[row / Step]; }

  // Loads the scales for one tile of the result. The whole warp calls every method.
  class Loader {
    static constexpr u32 kPerLane = ceil_div(kCount, kWarpSize);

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

  // One warp runs this, beside the one that loads the operands. No stage fills without its
  // arrivals, so it cannot miss a phase of the empty barrier that it waits for.
  template <class Ring, class Operands = Config::Operands>
  GPUMEM_DEVICE void produce(Ring& pipeline, const auto& scheduler, const ScaleSources& sources,
                             const Operands::Shape& shape) {
    typename Ring::Producer producer(pipeline);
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
        detail::arrive_after_async_copies(producer.full(stage).address());
      }
    });
    producer.drain();
  }

  A a[Config::kStages];
  B b[Config::kStages];
};

}  // namespace gpumem::kernels
