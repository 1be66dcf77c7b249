// Which tile a CTA takes next, and which steps a tile needs. One whole warp calls all of this.
#pragma once

#include "attention/geometry.cuh"
#include "attention/scores.cuh"
#include "gpumem/common.cuh"
#include "gpumem/warp.cuh"

namespace gpumem::kernels::attention {

// A *line* is one head of one sequence. Tiles are numbered in sections of a few lines, whose
// streamed tokens fit in L2 together. Within a section, those that a causal mask makes longest come
// first. The last section may be wider, so that it has enough short tiles to even out the CTAs'
// work.
template <class Config>
struct TileOrder {
  GPUMEM_DEVICE u32 count() const { return lines * tiles_per_line; }

  GPUMEM_DEVICE Tile tile(u32 number, const Shape& shape, const Config::Scoring& scoring) const {
    constexpr u32 kHeadsPerLine = Config::kKeysAreRows ? Config::kGroup : Config::kTileHeads;
    const u32 first_line =
        min(number / (section_lines * tiles_per_line) * section_lines, last_section);
    const u32 width = first_line == last_section ? lines - first_line : section_lines;
    const u32 in_section = number - first_line * tiles_per_line;
    const u32 rank = in_section / width;
    const u32 head = (first_line + in_section % width) * kHeadsPerLine;
    const u32 batch = head / shape.heads;
    return {batch, head % shape.heads,
            (Config::kKeysAreRows ? rank : tiles_per_line - 1 - rank) * Config::kTileTokens,
            live_queries(shape, scoring, batch)};
  }

  u32 lines;
  u32 tiles_per_line;
  u32 section_lines;
  u32 last_section;  // Its first line.
};

// Calls visit(number) for this CTA's share of `count` tiles. With a `counter`, which starts at
// zero, a CTA takes the next tile whenever it is free. Otherwise they are dealt in turn.
template <class Visit>
GPUMEM_DEVICE void for_each_tile(u32 count, u32* counter, Visit visit) {
#pragma unroll 1
  for (u32 number = blockIdx.x; number < count;) {
    visit(number);
    if (counter == nullptr) {
      number += gridDim.x;
    } else {
      number = gridDim.x + warp_uniform(lane_index() == 0 ? atomicAdd(counter, 1) : 0);
    }
  }
}

// Bounds on a mask over a block: whether any of it can be visible, and whether all of it must be.
struct Visibility {
  bool some;
  bool all;
};

// Over the tile's rows, and `columns` tokens from the step's first on.
template <class Config>
GPUMEM_DEVICE Visibility visibility_of(const Shape& shape, const auto& scoring, const Tile& tile,
                                       const Step& step, u32 first_column, u32 columns) {
  constexpr u32 kQueries = Config::kKeysAreRows ? Config::kColumns : Config::kTileTokens;
  constexpr u32 kKeys = Config::kKeysAreRows ? Config::kTileTokens : Config::kColumns;
  const Position first = position_of<Config>(tile, step, 0, first_column);
  const Position end =
      position_of<Config>(tile, step, kTileRows<Config> - 1, first_column + columns - 1);
  const Position last{.batch = end.batch,
                      .head = end.head,
                      .query = min(end.query, shape.queries - 1),
                      .key = min(end.key, shape.keys - 1)};
  const Position block{.batch = first.batch,
                       .head = first.head / Config::kTileHeads,
                       .query = first.query / kQueries,
                       .key = first.key / kKeys};
  const auto bounds = scoring.mask_bounds(first, last, block);
  const bool exists = Config::kKeysAreRows ? end.query < tile.live_queries
                                           : end.key < shape.keys && last.query < tile.live_queries;
  return {.some = bounds[1] != 0 && first.query < tile.live_queries && first.key < shape.keys,
          .all = bounds[0] != 0 && exists};
}

// Calls visit(step) for each step that `tile` needs, and at least once. Where `parts` CTAs share a
// tile, this is the share of CTA `part`. is_exact(step) says whether a step takes the exact way.
//
// Each lane judges one block, so a hidden block costs a fraction of an instruction's time.
template <class Config, class IsExact, class Visit>
GPUMEM_DEVICE void for_each_step(const Shape& shape, const auto& scoring, const Tile& tile,
                                 IsExact is_exact, Visit visit, u32 part = 0, u32 parts = 1) {
  // A tile of keys meets the queries of every head in its group.
  constexpr u32 kHeads = Config::kKeysAreRows ? Config::kGroup : 1;
  const u32 tokens = Config::kKeysAreRows ? shape.queries : shape.keys;
  const u32 blocks = ceil_div(tokens, Config::kColumns);

  // A step waits here until it is known whether another follows. If nothing is visible, this one
  // stays: it lies past the last token, so it reads no tokens and adds nothing.
  Step waiting{.word = round_up(tokens, Step::kAlignment) | Step::kMasked, .head = tile.head};
  bool has_found = false;
#pragma unroll 1
  for (u32 base = part; base < kHeads * blocks; base += kWarpSize * parts) {
    const u32 index = base + lane_index() * parts;
    // Start where a causal mask hides nothing, so that a line's tiles read the same tokens at once.
    const u32 block = Config::kKeysAreRows ? blocks - 1 - index / kHeads : index;
    Step own{.word = block * Config::kColumns, .head = tile.head + index % kHeads};
    bool is_needed = false;
    if (index < kHeads * blocks) {
      const auto [some, all] =
          visibility_of<Config>(shape, scoring, tile, own, 0, Config::kColumns);
      const bool exact = is_exact(own);
      is_needed = some || exact;
      own.word |= (all ? 0 : Step::kMasked) | (exact ? Step::kExact : 0);
    }
#pragma unroll 1
    for (u32 lanes = __ballot_sync(~0U, is_needed); lanes != 0; lanes &= lanes - 1) {
      if (has_found) visit(waiting);
      const i32 lane = __ffs(static_cast<i32>(lanes)) - 1;
      waiting.word = __shfl_sync(~0U, own.word, lane);
      if constexpr (kHeads > 1) waiting.head = __shfl_sync(~0U, own.head, lane);
      has_found = true;
    }
  }
  waiting.word |= Step::kLast;
  visit(waiting);
}

}  // namespace gpumem::kernels::attention
