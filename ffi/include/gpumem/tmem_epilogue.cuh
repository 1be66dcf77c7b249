// Empties an accumulator in tensor memory into a chunk store.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/tmem.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem {

// Each of a warpgroup's warps calls it, to store its own 32 rows of the next accumulator.
// `accumulators` is a TmemPipeline's Consumer, and `store` is a TmaChunkStore or the like.
template <class Consumer, class Store>
GPUMEM_DEVICE void tmem_epilogue(Consumer& accumulators, Store& store, const WorkTile& tile,
                                 SourceLocation caller = SourceLocation::here()) {
  using Chunk = typename Store::Chunk;
  static_assert(Consumer::kColumns % Chunk::kColumns == 0,
                "a tile's rows are a multiple of 128 bytes");
  // This shape gives each lane the values that wgmma would, which is what a chunk takes.
  constexpr TmemShape kFragment{.data_paths = 16, .bits = 256, .repeat = Chunk::kColumns / 8};
  static_assert(kFragment.width() == Chunk::kValuesPerLane);

  const u32 row = Consumer::first_row();
  const TmemAddress accumulator = detail::acquire_for(accumulators, caller);
  const auto move_columns = [&](u32 column, bool is_last) {
    const auto upper = (accumulator + column).template load_upper<float, kFragment>();
    const auto lower = (accumulator + column).template load_lower<float, kFragment>();
    TmemAddress::wait_load<detail::TargetOf<Chunk::kColumns>>();
    // The accumulator is released before the stores, which may have to wait for staging.
    if (is_last) accumulators.release();
    store.store(Chunk::from(&upper[0]), tile, row, column);
    store.store(Chunk::from(&lower[0]), tile, row + Chunk::kRows, column);
  };

  constexpr u32 kLast = Consumer::kColumns - Chunk::kColumns;
#pragma unroll 1
  for (u32 column = 0; column != kLast; column += Chunk::kColumns) move_columns(column, false);
  move_columns(kLast, true);
}

}  // namespace gpumem
