// The shared memory through which one producer warp feeds the consumer warpgroups.
//
// There are three rings: one of tiles, and one for each of the two arrays that a step streams.
// Those are keys and values, or queries and the result's cotangent. The producer writes what a tile
// or a step is beside its data, so the consumers do no scheduling of their own.
#pragma once

#include "attention/geometry.cuh"
#include "attention/scores.cuh"
#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/pipeline.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/warp.cuh"
#include "gpumem/wgmma.cuh"

namespace gpumem::kernels::attention {

template <class Config, u32 TileArrays>
struct Stages {
  static constexpr u32 kConsumerWarps = Config::kConsumers * kWarpsPerWarpgroup;
  // A product over the features stops at the last that exists. TMA fills the rest with zeros.
  static constexpr u32 kFeatureSteps = ceil_div(Config::kHeadSize, 16);

  template <u32 Tokens>
  using TokenTile = OperandTile<Config::kType, Major::K, Tokens, kSwizzleRowBytes,
                                round_up(2 * Config::kHeadSize, kSwizzleRowBytes)>;
  using Rows = TokenTile<Config::kConsumers * kWgmmaM>;
  using Columns = TokenTile<Config::kColumns>;
  template <u32 Count>
  using Ring = Pipeline<Count, kConsumerWarps, ClusterGrid<1, 1>>;

  // One thread calls it, before a barrier.
  GPUMEM_DEVICE void init() {
    tile_ring.init();
    first_ring.init();
    second_ring.init();
  }

  Rows rows[Config::kTileStages][TileArrays];
  Columns first[Config::kFirstStages];
  Columns second[Config::kSecondStages];
  Config::Scoring::Staged staged[Config::kFirstStages];
  Tile tiles[Config::kTileStages];
  Step steps[Config::kFirstStages];
  Ring<Config::kTileStages> tile_ring;
  Ring<Config::kFirstStages> first_ring;
  Ring<Config::kSecondStages> second_ring;
};

// Loads one box into each panel of `tile`, from `row` on. `coords` follow that of the features.
template <CacheEviction Eviction = CacheEviction::EVICT_NORMAL, class TokenTile>
GPUMEM_DEVICE void load_panels(TokenTile& tile, const TensorMap& map, Mbarrier& full,
                               const u32 (&coords)[3], u32 row = 0) {
#pragma unroll
  for (u32 panel = 0; panel < TokenTile::kPanels; ++panel) {
    cp_async_bulk_tensor_shared_cluster_global<Eviction>(
        tile.rows[panel * TokenTile::kPanelRows + row], map, full,
        {static_cast<i32>(panel * TokenTile::kPanelWidth), static_cast<i32>(coords[0]),
         static_cast<i32>(coords[1]), static_cast<i32>(coords[2])});
  }
}

// The producer's end. The whole warp calls each method, and one lane runs load(stage, barrier),
// which starts copies of `bytes` in all.
template <class Config, u32 TileArrays>
class StageWriter {
  using Shared = Stages<Config, TileArrays>;

 public:
  GPUMEM_DEVICE explicit StageWriter(Shared& shared)
      : shared_(shared),
        tiles_(shared.tile_ring),
        first_(shared.first_ring),
        second_(shared.second_ring) {}

  GPUMEM_DEVICE void send_tile(const Tile& tile, u32 bytes, auto load) {
    send(tiles_, bytes, [&](u32 stage) { shared_.tiles[stage] = tile; }, load);
  }

  GPUMEM_DEVICE void send_end() {
    send_tile(Tile::end(), 0, [](u32, Mbarrier&) {});
  }

  // This adds the blocks that the scoring stages.
  GPUMEM_DEVICE void send_first(const Config::Scoring& scoring, const Tile& tile, const Step& step,
                                u32 bytes, auto load) {
    const bool with_mask = step.is(Step::kMasked | Step::kExact);
    const auto load_all = [&](u32 stage, Mbarrier& full) {
      load(stage, full);
      scoring.stage(shared_.staged[stage], full, position_of<Config>(tile, step, 0, 0), with_mask);
    };
    send(
        first_, bytes + scoring.staged_bytes(with_mask),
        [&](u32 stage) { shared_.steps[stage] = step; }, load_all);
  }

  // For a stage that is no step.
  GPUMEM_DEVICE void send_first(u32 bytes, auto load) {
    send(first_, bytes, [](u32) {}, load);
  }

  GPUMEM_DEVICE void send_second(u32 bytes, auto load) {
    send(second_, bytes, [](u32) {}, load);
  }

 private:
  static GPUMEM_DEVICE void send(auto& ring, u32 bytes, auto describe, auto load) {
    const u32 stage = ring.acquire();
    if (elect_one_sync()) {
      describe(stage);
      ring.full(stage).arrive_and_expect_bytes(bytes);  // This publishes the description.
      load(stage, ring.full(stage));
    }
    __syncwarp();  // Or ptxas would guard each later shuffle and vote against divergence.
  }

  Shared& shared_;
  Shared::template Ring<Config::kTileStages>::Producer tiles_;
  Shared::template Ring<Config::kFirstStages>::Producer first_;
  Shared::template Ring<Config::kSecondStages>::Producer second_;
};

// A consumer warpgroup's end. It multiplies its own 64 rows of the tile.
template <class Config, u32 TileArrays>
class StageReader {
  using Shared = Stages<Config, TileArrays>;

 public:
  GPUMEM_DEVICE StageReader(Shared& shared, u32 first_row)
      : first(shared.first_ring),
        second(shared.second_ring),
        shared_(shared),
        tiles_(shared.tile_ring),
        first_row_(first_row) {}

  // False at the end.
  GPUMEM_DEVICE bool next_tile(StepScores<Config>& scores) {
    tile_stage_ = tiles_.acquire();
    scores.tile = shared_.tiles[tile_stage_];
    scores.tile.first = warp_uniform(scores.tile.first);
    if (scores.tile.is_end()) release_tile();
    return !scores.tile.is_end();
  }

  GPUMEM_DEVICE u32 tile_stage() const { return tile_stage_; }

  // Call once the last products with the tile's rows have finished.
  GPUMEM_DEVICE void release_tile() {
    __syncwarp();
    tiles_.release();
  }

  GPUMEM_DEVICE void read_step(StepScores<Config>& scores, u32 stage) const {
    scores.step = shared_.steps[stage];
    scores.step.word = warp_uniform(scores.step.word);
    scores.staged = &shared_.staged[stage];
  }

  // Starts the product of one of the tile's arrays with `columns`, over the features.
  GPUMEM_DEVICE void start_product(RegisterTile<Config::kColumns>& product, u32 array,
                                   const Shared::Columns& columns) {
    // Hoisted out of the loop, the rows' descriptors would take registers that it cannot spare.
    asm volatile("" : "+r"(first_row_));
    wgmma_start<Shared::kFeatureSteps>(product, shared_.rows[tile_stage_][array], first_row_,
                                       columns, false);
  }

  Shared::template Ring<Config::kFirstStages>::Consumer first;
  Shared::template Ring<Config::kSecondStages>::Consumer second;

 private:
  Shared& shared_;
  Shared::template Ring<Config::kTileStages>::Consumer tiles_;
  u32 first_row_;
  u32 tile_stage_ = 0;
};

// Runs produce() in one warp and consume(first_row) in each consumer warpgroup, which get the
// registers that the producer's warpgroup does not need.
template <class Config>
GPUMEM_DEVICE void run_roles(auto produce, auto consume) {
  constexpr u32 kConsumerWarps = Config::kConsumers * kWarpsPerWarpgroup;
  const u32 warp = warp_index();
  if (warp >= kConsumerWarps) {
    if constexpr (Config::kConsumers > 1) warpgroup_release_registers<Config::kProducerRegisters>();
    if (warp == kConsumerWarps) produce();
  } else {
    if constexpr (Config::kConsumers > 1) warpgroup_claim_registers<Config::kConsumerRegisters>();
    consume(warp / kWarpsPerWarpgroup * kWgmmaM);
  }
}

}  // namespace gpumem::kernels::attention
