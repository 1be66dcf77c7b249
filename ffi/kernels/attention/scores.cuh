// Turns products of queries and keys into scores, through the functions that the host generates.
//
// A query is *ordinary* if its largest score is moderate, and so far above the fill that masked
// keys weigh nothing. Ordinary queries take the fast way: masked blocks are skipped, and one fma
// scales and shifts each score. Any other query, such as one that sees no key, takes the *exact*
// way, which visits every key and gives masked ones the fill, as JAX does.
#pragma once

#include "attention/geometry.cuh"
#include "attention/score_operands.cuh"
#include "gemm/scalar_math.cuh"
#include "gpumem/common.cuh"
#include "gpumem/fast_math.cuh"

namespace gpumem::kernels::attention {

// Up to here, the rounding of the shift changes a probability by less than 2^-10.
inline constexpr float kLargestOrdinaryScore = 8192;

template <class Scoring>
GPUMEM_DEVICE bool is_ordinary(float maximum, const Shape& shape) {
  constexpr float kUnderflow = 104;  // exp(-104) is zero in float32.
  return fabsf(maximum) <= kLargestOrdinaryScore &&
         (!Scoring::kHasMask || maximum - shape.fill >= kUnderflow);
}

GPUMEM_DEVICE u32 live_queries(const Shape& shape, const auto& scoring, u32 batch) {
  return min(static_cast<u32>(max(scoring.query_length({.batch = batch}), 0)), shape.queries);
}

// Runs a generated function on one element. It is written for two, and the compiler drops the
// other.
template <class Function, u32 Results = 1, class... Bits>
GPUMEM_DEVICE Vector<float, Results> evaluate(float x, Bits... bits) {
  const float products[1][2] = {{x, x}};
  const u32 operands[][2] = {{u32{bits}, u32{bits}}...};
  u32 words[2 * Results];
  Function::apply(products, operands, words);
  Vector<float, Results> results;
#pragma unroll
  for (u32 i = 0; i < Results; ++i) results[i] = __uint_as_float(words[2 * i]);
  return results;
}

// The scores of one warpgroup in one step.
template <class Config>
struct StepScores {
  using Scoring = Config::Scoring;

  GPUMEM_DEVICE Element position(TilePlace at) const {
    const Position whole = position_of<Config>(tile, step, first_row + at.row(), at.column());
    const u32 row = first_row + TilePlace{0}.row();
    const u32 column = TilePlace{0}.column();
    const u32 down = at.own_row() * 8;
    const u32 across = at.own_column() / 2 * 8;
    const u32 odd = at.own_column() % 2;
    if constexpr (Config::kKeysAreRows) return {whole, column + odd, row, across, down, false};
    return {whole, row, column, down, across + odd, true};
  }

  // Rows past the last token are never stored, so they need no check.
  GPUMEM_DEVICE bool exists(TilePlace at) const {
    constexpr bool kChecksQueries = Config::kKeysAreRows || Scoring::kHasQueryLengths;
    return (Config::kKeysAreRows || position(at).key < shape.keys) &&
           (!kChecksQueries || position(at).query < tile.live_queries);
  }

  GPUMEM_DEVICE bool is_visible(TilePlace at) const {
    // The mask comes first, or its loads would each stand behind a branch.
    return scoring.sees(position(at), *staged) && exists(at);
  }

  GPUMEM_DEVICE float unmasked(float product, TilePlace at) const {
    return scoring.score(__fmul_rn(product, shape.scale), position(at), *staged);
  }

  GPUMEM_DEVICE float exact(float product, TilePlace at) const {
    const float score = unmasked(product, at);
    const float masked = scoring.sees(position(at), *staged) ? score : shape.fill;
    return exists(at) ? masked : -kInfinity;
  }

  // The fast way leaves a plain product unscaled: fast(...) * fast_factor() is the score in base 2.
  GPUMEM_DEVICE float fast(float product, TilePlace at) const {
    return Scoring::kHasScore ? unmasked(product, at) : product;
  }
  GPUMEM_DEVICE float fast_factor() const {
    return Scoring::kHasScore ? kLog2e : shape.scale * kLog2e;
  }

  // The derivative of the score by the scaled product.
  GPUMEM_DEVICE float slope(float product, TilePlace at) const {
    return scoring.slope(__fmul_rn(product, shape.scale), position(at), *staged);
  }

  const Shape& shape;
  const Scoring& scoring;
  Tile tile;
  Step step;
  u32 first_row;
  const Scoring::Staged* staged;
};

}  // namespace gpumem::kernels::attention
