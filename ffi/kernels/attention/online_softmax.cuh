// A softmax over keys that arrive a step at a time.
#pragma once

#include "attention/scores.cuh"
#include "gpumem/common.cuh"
#include "gpumem/fast_math.cuh"
#include "gpumem/register_tile.cuh"

namespace gpumem::kernels::attention {

// Each row's largest score, and its sum of exp(score - maximum).
struct RowSummary {
  RowValues maxima;
  RowValues sums;
};

template <class Config>
class OnlineSoftmax {
  using Scores = StepScores<Config>;
  // Starting from a finite peak that is not ordinary spares each step a test for minus infinity.
  static constexpr float kLowestPeak = -4 * kLargestOrdinaryScore;

 public:
  // A sink is a first score, which one of a row's four lanes counts.
  GPUMEM_DEVICE void start(const Scores& scores, bool is_exact, bool counts_sinks) {
    RowValues::for_each([&](TilePlace at) {
      const float sink = counts_sinks ? scores.scoring.sink(scores.position(at)) : -kInfinity;
      offsets_[at] = is_exact ? fmaxf(sink, -scalar::kLargest) : 0;
      peaks_[at] = is_exact ? 0 : fmaxf(sink * kLog2e, kLowestPeak);
      const float weight = fast_exp2((sink - offsets_[at]) * kLog2e - peaks_[at]);
      sums_[at] = Config::Scoring::kHasSinks && lane_index() % 4 == 0 ? weight : 0;
    });
  }

  // Replaces a step's products by their weights, and returns how much the earlier ones shrink.
  GPUMEM_DEVICE RowValues step(RegisterTile<Config::kColumns>& tile, const Scores& scores) {
    float factor = scores.fast_factor();
    if (!scores.step.is(Step::kExact | Step::kMasked)) {
      tile.map([&](float x, TilePlace at) { return scores.fast(x, at); });
    } else if (!scores.step.is(Step::kExact)) {
      tile.map([&](float x, TilePlace at) {
        const float score = scores.fast(x, at);
        return scores.is_visible(at) ? score : -kInfinity;
      });
    } else {
      tile.map([&](float x, TilePlace at) { return scores.exact(x, at); });
      subtract_maxima(tile);
      factor = kLog2e;
    }

    if constexpr (kTileRows<Config> <= 8) {
      // No thread's second row exists, and a constant lets the compiler drop the work on it.
      tile.map([](float x, TilePlace at) { return at.own_row() == 0 ? x : 0; });
    }

    const RowValues highest = tile.row_max();
    RowValues decay;
    RowValues::for_each([&](TilePlace at) {
      const float peak = fmaxf(peaks_[at], highest[at] * factor);
      decay[at] = fast_exp2(peaks_[at] - peak);
      peaks_[at] = peak;
    });
    tile.map([&](float x, TilePlace at) { return fast_exp2(fmaf(x, factor, -peaks_[at])); });
    const RowValues added = tile.reduce_own_rows(Sum{});
    RowValues::for_each([&](TilePlace at) { sums_[at] = fmaf(sums_[at], decay[at], added[at]); });
    // The compiler would otherwise put all this off until it is needed, where nothing hides it.
    tile.pin();
    asm volatile("" : "+f"(sums_.values[0]), "+f"(sums_.values[1]));
    return decay;
  }

  GPUMEM_DEVICE RowSummary summary() const {
    RowSummary rows{.maxima = {}, .sums = sums_.across_lanes(Sum{})};
    RowValues::for_each([&](TilePlace at) {
      rows.maxima[at] = offsets_[at] + (offsets_[at] == kInfinity ? 0 : peaks_[at] * kLn2);
    });
    return rows;
  }

 private:
  // A huge score would overflow in base 2, or lose its neighbours to the rounding of the shift. So
  // the exact way subtracts first. That leaves a peak of zero once the step is over.
  GPUMEM_DEVICE void subtract_maxima(RegisterTile<Config::kColumns>& tile) {
    const RowValues highest = tile.row_max();
    RowValues::for_each([&](TilePlace at) {
      const float offset = fmaxf(offsets_[at], highest[at]);
      peaks_[at] = (offsets_[at] - offset) * kLog2e;
      offsets_[at] = offset;
    });
    tile.map([&](float x, TilePlace at) { return x - offsets_[at]; });
  }

  // A weight is 2^((score - offset) * log2(e) - peak).
  RowValues offsets_;
  RowValues peaks_;
  RowValues sums_;  // Of this thread's own columns.
};

}  // namespace gpumem::kernels::attention
