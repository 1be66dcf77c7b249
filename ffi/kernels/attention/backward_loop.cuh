// The consumers' loop of the backward pass. It is the same for both sides, with their roles
// exchanged:
//
//                      rows of the tile     first and second columns of a step
//   for queries        Q, dO                K, V
//   for keys, values   K, V                 Q, dO
//
//   S  = rows[0] first^T         P  = softmax(S)           dV       += P second
//   dP = rows[1] second^T        dS = P (dP - dots)        dQ or dK += dS first
//
// The loop for queries also makes the dots: from the result, or as the sums of P dP if one step has
// all the keys.
#pragma once

#include "attention/geometry.cuh"
#include "attention/query_statistics.cuh"
#include "attention/result_dots.cuh"
#include "attention/scores.cuh"
#include "attention/stages.cuh"
#include "gpumem/common.cuh"
#include "gpumem/register_tile.cuh"

namespace gpumem::kernels::attention {

// A launch writes only those that its Config asks for.
struct BackwardOutputs {
  TokenArray of_rows;  // dQ or dK
  TokenArray of_values;
  float* of_scores;  // [batch, heads, queries, keys], left alone where a block is hidden.
};

template <class Config>
struct BackwardShared {
  static constexpr u32 kArrays = Config::kForRows ? 2 : 1;
  static constexpr u32 kSlices =
      (Config::kKeysAreRows ? Config::kColumns : Config::kTileTokens) / QuerySlice::kSize;

  Stages<Config, kArrays> stages;
  // The statistics travel with the queries.
  QuerySlice slices[Config::kKeysAreRows ? Config::kFirstStages : Config::kTileStages][kSlices];
};

template <class Config>
class BackwardConsumer {
  using Shared = BackwardShared<Config>;
  using Products = RegisterTile<Config::kColumns>;
  using Gradient = RegisterTile<Config::kHeadSize>;
  using Operand = RegisterOperand<Config::kType, Config::kColumns / 16>;
  static constexpr bool kKeysAreRows = Config::kKeysAreRows;
  // The loop for dQ has the registers to start a step while the last one's product still runs.
  static constexpr bool kOverlaps = Config::kOverlaps;
  static constexpr bool kHasAllKeys = !kKeysAreRows && !Config::kReadsResult;
  static_assert(!kHasAllKeys || !Config::Scoring::kHasSlope, "P must be kept without a slope");

 public:
  GPUMEM_DEVICE BackwardConsumer(Shared& shared, const Shape& shape, const Config::Scoring& scoring,
                                 const QueryStatistics& statistics, const BackwardOutputs& out,
                                 u32 first_row)
      : shared_(shared),
        statistics_(statistics),
        out_(out),
        reader_(shared.stages, first_row),
        scores_{.shape = shape, .scoring = scoring, .first_row = first_row} {}

  GPUMEM_DEVICE void run() {
#pragma unroll 1
    while (reader_.next_tile(scores_)) {
      if constexpr (!kKeysAreRows) {
        queries_.read(shared_.slices[reader_.tile_stage()], scores_.first_row);
      }
      if constexpr (Config::kReadsResult) {
        queries_.dots = ResultDots<Config>::receive(shared_.stages, reader_, scores_.first_row);
      }
      Gradient of_rows;
      Gradient of_values;
      bool has_sums = false;
#pragma unroll 1
      do {
        add_step(of_rows, of_values, has_sums);
        has_sums = true;
      } while (!kHasAllKeys && !scores_.step.is(Step::kLast));
      if constexpr (kOverlaps) finish_step<0>();

      if constexpr (!kKeysAreRows) {
        queries_.write_dots(statistics_, scores_.shape, scores_.tile, scores_.first_row);
      }
      if constexpr (Config::kForRows) {
        of_rows.pin();
        if constexpr (!Config::kScalesEarly) scale(of_rows);
        store(of_rows, out_.of_rows, Config::kHeadOffsets.rows);
      }
      if constexpr (Config::kForValues) {
        of_values.pin();
        store(of_values, out_.of_values, Config::kHeadOffsets.other_rows);
      }
    }
  }

 private:
  GPUMEM_DEVICE void add_step(Gradient& of_rows, Gradient& of_values, bool has_sums) {
    Products weights;
    Products cotangents;
    const u32 stage = reader_.first.acquire();
    const auto& first = shared_.stages.first[stage];
    reader_.start_product(weights, 0, first);
    if constexpr (kOverlaps) finish_step<1>(has_sums);
    const auto& second = shared_.stages.second[reader_.second.acquire()];
    if constexpr (Config::kForRows) reader_.start_product(cotangents, 1, second);
    reader_.read_step(scores_, stage);
    if constexpr (kKeysAreRows) queries_.slices = shared_.slices[stage];

    wgmma_wait<Shared::kArrays - 1>(weights);
    Operand probabilities;
    Products slopes;
    if (!scores_.step.is(Step::kExact | Step::kMasked)) {
      recompute<0>(weights, probabilities, slopes);
    } else if (!scores_.step.is(Step::kExact)) {
      recompute<Step::kMasked>(weights, probabilities, slopes);
    } else {
      recompute<Step::kExact>(weights, probabilities, slopes);
    }
    if constexpr (Config::kForValues) {
      wgmma_start(of_values, probabilities, second.transposed(), has_sums);
    }

    if constexpr (Config::kForRows) {
      wgmma_wait<Config::kForValues ? 1 : 0>(cotangents);
      if constexpr (!Config::kForValues) reader_.second.release();
      if constexpr (kHasAllKeys) find_dots(weights, cotangents);
      weights.map([&](float x, TilePlace at) { return x * (cotangents[at] - queries_.dot(at)); });
      if constexpr (Config::kForScores) store_scores(weights, slopes);
      if constexpr (Config::kScalesEarly) scale(weights);
      Operand of_scores = weights.template as_operand<Config::kType>();
      wgmma_start(of_rows, of_scores, first.transposed(), has_sums);
    }
    if (scores_.step.is(Step::kLast)) reader_.release_tile();
    if constexpr (!kOverlaps) finish_step<0>();
  }

  // On the exact way a hidden key has a probability, which counts here but gives no gradient.
  GPUMEM_DEVICE void find_dots(Products& weights, const Products& cotangents) {
    float chains[4] = {};
    Products::for_each([&](TilePlace at) {
      chains[at.index % 4] = fmaf(weights[at], cotangents[at], chains[at.index % 4]);
    });
    queries_.dots = RowValues{chains[0] + chains[1], chains[2] + chains[3]}.across_lanes(Sum{});
    if (Config::Scoring::kHasMask && scores_.step.is(Step::kExact)) {
      weights.map([&](float x, TilePlace at) { return scores_.is_visible(at) ? x : 0; });
    }
  }

  GPUMEM_DEVICE void scale(auto& tile) const {
    tile.scale_rows({scores_.shape.scale, scores_.shape.scale});
  }

  // Waits for all but the newest `Pending` products, and frees the stages that the rest were using.
  template <u32 Pending>
  GPUMEM_DEVICE void finish_step(bool holds_stages = true) {
    wgmma_wait<Pending>();
    if (!holds_stages) return;
    reader_.first.release();
    if constexpr (Config::kForValues) reader_.second.release();
  }

  // Makes the probabilities from the products in `weights`. That then holds what multiplies
  // dP - dots: the probability times the score's slope, and zero where a key is hidden. If the
  // scores' own gradient is wanted, the `slopes` stay apart. For `find_dots`, it holds the
  // probability alone.
  template <u32 Flag>
  GPUMEM_DEVICE void recompute(Products& weights, Operand& probabilities, Products& slopes) const {
    Products unrounded;
    weights.map([&](float product, TilePlace at) {
      const bool is_visible = Flag == 0 || scores_.is_visible(at);
      if constexpr (Flag == Step::kExact) {
        const float above = scores_.exact(product, at) - queries_.offset(at);
        const float exponent = fmaf(above, kLog2e, -queries_.shift(at));
        // A huge score may not have been rounded as it was in the forward pass.
        const float probability = fast_exp2(exponent > 0 ? 0 : exponent);
        unrounded[at] = scores_.exists(at) ? probability : 0;
      } else {
        const float score = scores_.fast(product, at);
        const float probability =
            fast_exp2(fmaf(score, scores_.fast_factor(), -queries_.shift(at)));
        unrounded[at] = is_visible ? probability : 0;
      }
      if constexpr (kHasAllKeys) return unrounded[at];
      const float slope = scores_.slope(product, at);
      slopes[at] = is_visible ? slope : 0;
      const float weight = Config::kForScores ? unrounded[at] : unrounded[at] * slope;
      return is_visible ? weight : 0;
    });
    probabilities = unrounded.template as_operand<Config::kType>();
  }

  // Writes the cotangent of the scores, and turns it into that of the scaled products.
  GPUMEM_DEVICE void store_scores(Products& cotangents, const Products& slopes) const {
    const Shape& shape = scores_.shape;
    cotangents.map([&](float x, TilePlace place) {
      const Position at = scores_.position(place);
      const u64 row = u64{at.batch * shape.heads + at.head} * shape.queries + at.query;
      if (at.query < shape.queries && at.key < shape.keys)
        out_.of_scores[row * shape.keys + at.key] = x;
      return Config::Scoring::kHasSlope ? x * slopes[place] : x;
    });
  }

  GPUMEM_DEVICE void store(const Gradient& gradient, const TokenArray& out, u32 head_offset) const {
    const Tile& tile = scores_.tile;
    const u32 first = tile.first + scores_.first_row;
    const u32 tokens = kKeysAreRows ? scores_.shape.keys : scores_.shape.queries;
    const u32 head = head_offset + (kKeysAreRows ? tile.head / Config::kGroup : tile.head);
    gradient.template store<Config::kType>(out.at(tile.batch, first, head), out.token_stride,
                                           max(tokens, first) - first);
  }

  Shared& shared_;
  const QueryStatistics& statistics_;
  const BackwardOutputs& out_;
  StageReader<Config, Shared::kArrays> reader_;
  StepScores<Config> scores_;
  detail::If<kKeysAreRows, ColumnStatistics, RowStatistics> queries_{};
};

}  // namespace gpumem::kernels::attention
