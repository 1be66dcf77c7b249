// Attention's gradients. One launch makes those of the queries, and another those of the keys and
// the values, so that every sum stays in one CTA's registers and is added in a fixed order.
//
// Both are the same loop, with the sides exchanged:
//
//                      rows of the tile     columns of a step
//   for queries        Q, dO                K, V
//   for keys, values   K, V                 Q, dO
//
//   S = rows[0] first^T          P  = softmax(S)           dV      += P second
//   dP = rows[1] second^T        dS = P (dP - dots)        dQ or dK += dS first
//
// Large heads leave no registers for dK and dV together, and take a launch for each.
#pragma once

#include "attention/geometry.cuh"
#include "attention/query_statistics.cuh"
#include "attention/schedule.cuh"
#include "attention/scores.cuh"
#include "attention/stages.cuh"
#include "gpumem/bulk_copy.cuh"
#include "gpumem/common.cuh"
#include "gpumem/shared_memory.cuh"

namespace gpumem::kernels::attention {

// Maps have the coordinates (feature, head, token, batch).
template <class Config>
struct BackwardInputs {
  const TensorMap& rows;
  const TensorMap& other_rows;
  const TensorMap& first;
  const TensorMap& second;
  Shape shape;
  Config::Scoring scoring;
  QueryStatistics statistics;
};

// A launch writes only those that its Config asks for.
struct BackwardOutputs {
  TokenArray of_rows;  // dQ or dK
  TokenArray of_values;
  float* of_scores;  // [batch, heads, queries, keys], left alone where a block is hidden.
};

template <class Config>
class Backward {
  using Inputs = BackwardInputs<Config>;
  using Scores = StepScores<Config>;
  using Products = RegisterTile<Config::kColumns>;
  using Gradient = RegisterTile<Config::kHeadSize>;
  using Operand = RegisterOperand<Config::kType, Config::kColumns / 16>;
  static constexpr bool kKeysAreRows = Config::kKeysAreRows;
  static constexpr u32 kArrays = Config::kForRows ? 2 : 1;
  using Buffers = Stages<Config, kArrays>;

  // The statistics travel with the queries.
  static constexpr u32 kQueries = kKeysAreRows ? Config::kColumns : Config::kTileTokens;
  using Groups = QueryGroup[kQueries / QueryGroup::kSize];

  struct Shared {
    Buffers stages;
    Groups groups[kKeysAreRows ? Config::kFirstStages : Config::kTileStages];
  };
  static_assert(Config::kSharedBytes >= sizeof(Shared), "the host gives too little shared memory");

 public:
  static GPUMEM_DEVICE void run(const Inputs& in, const BackwardOutputs& out,
                                const TileOrder<Config>& order, u32* counter) {
    Shared& shared = *external_memory<Shared>();
    if (threadIdx.x == 0) {
      prefetch_tensor_map(in.rows);
      prefetch_tensor_map(in.other_rows);
      prefetch_tensor_map(in.first);
      prefetch_tensor_map(in.second);
      shared.stages.init();
    }
    __syncthreads();
    const auto produce = [&] {
      StageWriter<Config, kArrays> writer(shared.stages);
      for_each_tile(order.count(), counter, [&](u32 number) {
        send(shared, writer, in, order.tile(number, in.shape, in.scoring));
      });
      writer.send_end();
    };
    run_roles<Config>(produce, [&](u32 first_row) { consume(shared, in, out, first_row); });
  }

 private:
  static GPUMEM_DEVICE void send(Shared& shared, auto& writer, const Inputs& in, const Tile& tile) {
    constexpr u32 kTileBytes = sizeof(shared.stages.rows[0]) + (kKeysAreRows ? 0 : sizeof(Groups));
    constexpr u32 kStepBytes = sizeof(typename Buffers::Columns);
    const u32 key_head = tile.head / Config::kGroup;
    const auto group_of = [&](const Step& step) {
      const Position at = position_of<Config>(tile, step, 0, 0);
      return in.statistics.index_of(in.shape, at.batch, at.head, at.query);
    };
    const auto load_groups = [&](u32 stage, Mbarrier& full, const Step& step) {
      cp_async_bulk_shared_cluster_global(shared.groups[stage], in.statistics.data + group_of(step),
                                          sizeof(Groups), full);
    };
    const auto is_exact = [&](const Step& step) {
      u32 any = 0;
#pragma unroll
      for (u32 i = 0; i < kQueries / QueryGroup::kSize; ++i) {
        any |= __ldg(in.statistics.needs_exact + group_of(step) + i);
      }
      return any != 0;
    };

    writer.send_tile(tile, kTileBytes, [&](u32 stage, Mbarrier& full) {
      const u32 at[] = {kKeysAreRows ? key_head : tile.head, tile.first, tile.batch};
      load_panels(shared.stages.rows[stage][0], in.rows, full, at);
      if constexpr (kArrays > 1) load_panels(shared.stages.rows[stage][1], in.other_rows, full, at);
      if constexpr (!kKeysAreRows) load_groups(stage, full, {});
    });
    for_each_step<Config>(in.shape, in.scoring, tile, is_exact, [&](const Step& step) {
      const u32 at[] = {kKeysAreRows ? step.head : key_head, step.first(), tile.batch};
      constexpr u32 kFirstBytes = kStepBytes + (kKeysAreRows ? sizeof(Groups) : 0);
      writer.send_first(in.scoring, tile, step, kFirstBytes, [&](u32 stage, Mbarrier& full) {
        load_panels(shared.stages.first[stage], in.first, full, at);
        if constexpr (kKeysAreRows) load_groups(stage, full, step);
      });
      writer.send_second(kStepBytes, [&](u32 stage, Mbarrier& full) {
        load_panels(shared.stages.second[stage], in.second, full, at);
      });
    });
  }

  // The statistics of the queries that are a tile's rows, in registers.
  struct RowStatistics {
    GPUMEM_DEVICE void read(const Groups& groups, u32 first_row) {
      RowValues::for_each([&](TilePlace at) {
        const QueryGroup& group = groups[(first_row + at.row()) / QueryGroup::kSize];
        const u32 i = at.row() % QueryGroup::kSize;
        shifts[at] = group.shifts[i];
        offsets[at] = group.offsets[i];
        dots[at] = group.dots[i];
      });
    }

    GPUMEM_DEVICE float shift(TilePlace at) const { return shifts[at]; }
    GPUMEM_DEVICE float offset(TilePlace at) const { return offsets[at]; }
    GPUMEM_DEVICE float dot(TilePlace at) const { return dots[at]; }

    RowValues shifts;
    RowValues offsets;
    RowValues dots;
  };

  // Those of a step's columns would take too many registers, and are read when they are used.
  struct ColumnStatistics {
    GPUMEM_DEVICE float shift(TilePlace at) const { return pick(group(at).shifts, at); }
    GPUMEM_DEVICE float offset(TilePlace at) const { return pick(group(at).offsets, at); }
    GPUMEM_DEVICE float dot(TilePlace at) const { return pick(group(at).dots, at); }

    GPUMEM_DEVICE const QueryGroup& group(TilePlace at) const { return groups[at.index / 8]; }
    // A thread's columns come in pairs, which one load fetches.
    static GPUMEM_DEVICE float pick(const float* values, TilePlace at) {
      const float2 pair =
          reinterpret_cast<const float2*>(values)[at.index / 4 % 2 * 4 + lane_index() % 4];
      return at.index % 2 == 0 ? pair.x : pair.y;
    }

    const QueryGroup* groups;
  };

  static GPUMEM_DEVICE void consume(Shared& shared, const Inputs& in, const BackwardOutputs& out,
                                    u32 first_row) {
    StageReader<Config, kArrays> reader(shared.stages, first_row);
    Scores scores{in.shape, in.scoring, {}, {}, first_row};
    detail::If<kKeysAreRows, ColumnStatistics, RowStatistics> queries;
    const auto release = [&] {
      reader.first.release();
      if constexpr (Config::kForValues) reader.second.release();
    };

#pragma unroll 1
    while (reader.next_tile(scores)) {
      if constexpr (!kKeysAreRows) queries.read(shared.groups[reader.tile_stage()], first_row);
      Gradient of_rows;
      Gradient of_values;
      bool has_sums = false;
#pragma unroll 1
      do {
        Products weights;
        Products cotangents;
        const u32 first = reader.first.acquire();
        reader.start_product(weights, 0, shared.stages.first[first]);
        if constexpr (Config::kOverlaps) {  // The last step's products are still running.
          wgmma_wait<1>();
          if (has_sums) release();
        }
        const u32 second = reader.second.acquire();
        if constexpr (Config::kForRows) {
          reader.start_product(cotangents, 1, shared.stages.second[second]);
        }
        reader.read_step(scores, first);
        if constexpr (kKeysAreRows) queries.groups = shared.groups[first];

        wgmma_wait<kArrays - 1>(weights);
        Operand probabilities;
        Products slopes;
        if (!scores.step.is(Step::kExact | Step::kMasked)) {
          recompute<0>(weights, probabilities, slopes, scores, queries);
        } else if (!scores.step.is(Step::kExact)) {
          recompute<Step::kMasked>(weights, probabilities, slopes, scores, queries);
        } else {
          recompute<Step::kExact>(weights, probabilities, slopes, scores, queries);
        }
        if constexpr (Config::kForValues) {
          wgmma_start(of_values, probabilities, shared.stages.second[second].transposed(),
                      has_sums);
        }
        if constexpr (Config::kForRows) {
          wgmma_wait<Config::kForValues ? 1 : 0>(cotangents);
          if constexpr (!Config::kForValues) reader.second.release();
          weights.map(
              [&](float x, TilePlace at) { return x * (cotangents[at] - queries.dot(at)); });
          if constexpr (Config::kForScores) store_scores(weights, slopes, scores, out.of_scores);
          Operand of_scores = weights.template as_operand<Config::kType>();
          wgmma_start(of_rows, of_scores, shared.stages.first[first].transposed(), has_sums);
        }
        if (scores.step.is(Step::kLast)) reader.release_tile();

        if constexpr (!Config::kOverlaps) {
          wgmma_wait<0>();
          release();
        }
        has_sums = true;
      } while (!scores.step.is(Step::kLast));
      if constexpr (Config::kOverlaps) {
        wgmma_wait<0>();
        release();
      }
      if constexpr (Config::kForRows) of_rows.pin();
      if constexpr (Config::kForValues) of_values.pin();

      if constexpr (Config::kForRows) {
        of_rows.map([&](float x, TilePlace) { return x * in.shape.scale; });
        store(of_rows, out.of_rows, scores);
      }
      if constexpr (Config::kForValues) store(of_values, out.of_values, scores);
    }
  }

  // Makes the probabilities from the products in `weights`. That then holds what multiplies
  // dP - dots: the probability times the score's slope, and zero where a key is hidden. If the
  // scores' own gradient is wanted, the `slopes` stay apart.
  template <u32 Flag>
  static GPUMEM_DEVICE void recompute(Products& weights, Operand& probabilities, Products& slopes,
                                      const Scores& scores, const auto& queries) {
    Products plain;
    weights.map([&](float product, TilePlace at) {
      const bool is_visible = Flag == 0 || scores.is_visible(at);
      if constexpr (Flag == Step::kExact) {
        const float above = scores.exact(product, at) - queries.offset(at);
        const float exponent = fmaf(above, kLog2e, -queries.shift(at));
        // A huge score may not have been rounded as it was in the forward pass.
        const float probability = fast_exp2(exponent > 0 ? 0 : exponent);
        plain[at] = scores.exists(at) ? probability : 0;
      } else {
        const float score = scores.fast(product, at);
        const float probability = fast_exp2(fmaf(score, scores.fast_factor(), -queries.shift(at)));
        plain[at] = is_visible ? probability : 0;
      }
      const float slope = scores.slope(product, at);
      slopes[at] = is_visible ? slope : 0;
      const float weight = Config::kForScores ? plain[at] : plain[at] * slope;
      return is_visible ? weight : 0;
    });
    probabilities = plain.template as_operand<Config::kType>();
  }

  // Writes the cotangent of the scores, and turns it into that of the scaled products.
  static GPUMEM_DEVICE void store_scores(Products& cotangents, const Products& slopes,
                                         const Scores& scores, float* out) {
    const Shape& shape = scores.shape;
    cotangents.map([&](float x, TilePlace place) {
      const Position at = scores.position(place);
      const u64 row = u64{at.batch * shape.heads + at.head} * shape.queries + at.query;
      if (at.query < shape.queries && at.key < shape.keys) out[row * shape.keys + at.key] = x;
      return Config::Scoring::kHasSlope ? x * slopes[place] : x;
    });
  }

  static GPUMEM_DEVICE void store(const Gradient& gradient, const TokenArray& out,
                                  const Scores& scores) {
    const Tile& tile = scores.tile;
    const u32 first = tile.first + scores.first_row;
    const u32 tokens = kKeysAreRows ? scores.shape.keys : scores.shape.queries;
    const u32 head = kKeysAreRows ? tile.head / Config::kGroup : tile.head;
    gradient.template store<Config::kType>(out.at(tile.batch, first, head), out.token_stride,
                                           max(tokens, first) - first);
  }
};

}  // namespace gpumem::kernels::attention
