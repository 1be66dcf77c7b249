// Attention's forward pass: a persistent, warp-specialised kernel.
//
// With few queries, a tile packs the heads of a group into its rows, so that each key is read once.
//
// Only a tile's result shows whether its queries were ordinary. So a CTA first takes all its tiles
// the fast way, and then does again, the exact way, any that were not.
#pragma once

#include "attention/forward_loop.cuh"
#include "attention/geometry.cuh"
#include "attention/schedule.cuh"
#include "attention/stages.cuh"
#include "gpumem/common.cuh"
#include "gpumem/shared_memory.cuh"

namespace gpumem::kernels::attention {

template <class Config>
class Forward {
  using Inputs = ForwardInputs<Config>;
  using Scoring = Config::Scoring;
  using Result = ForwardConsumer<Config>::Result;

  struct Shared {
    Stages<Config, 1> stages;
    u32 needs_exact;
  };
  static_assert(Config::kSharedBytes >= sizeof(Shared), "the host gives too little shared memory");

 public:
  // `history` has room for a number for each tile.
  static GPUMEM_DEVICE void run(const Inputs& in, const ForwardOutputs& out,
                                const TileOrder<Config>& order, u32* counter, u32* history) {
    Shared& shared = *external_memory<Shared>();
    if (threadIdx.x == 0) {
      prefetch_tensor_map(in.queries);
      prefetch_tensor_map(in.keys);
      prefetch_tensor_map(in.values);
      shared.stages.init();
      shared.needs_exact = 0;
    }
    __syncthreads();
    run_roles<Config>([&] { produce(shared, in, out, order, counter, history); },
                      [&](u32 first_row) { consume(shared, in, out, first_row); });
  }

 private:
  // The producer and the consumers meet here after the fast way.
  static GPUMEM_DEVICE bool needs_exact(const Shared& shared) {
    sync_warps<1, Config::kConsumers * kWarpsPerWarpgroup + 1>();
    return warp_uniform(shared.needs_exact) != 0;
  }

  static GPUMEM_DEVICE void produce(Shared& shared, const Inputs& in, const ForwardOutputs& out,
                                    const TileOrder<Config>& order, u32* counter, u32* history) {
    constexpr u32 kNone = ~0U;
    ForwardProducer<Config> producer(shared.stages, in);
    u32 latest = kNone;  // `history` links each of this CTA's tiles to the one before.
    for_each_tile(order.count(), counter, [&](u32 number) {
      producer.send(order.tile(number, in.shape, in.scoring), false);
      if (lane_index() == 0) history[number] = latest;
      latest = number;
    });
    producer.send_end();

    if (!needs_exact(shared)) return;
#pragma unroll 1
    for (; latest != kNone; latest = warp_uniform(history[latest])) {
      const Tile tile = order.tile(latest, in.shape, in.scoring);
      if (!was_ordinary(tile, in.shape, out)) producer.send(tile, true);
    }
    producer.send_end();
  }

  static GPUMEM_DEVICE bool was_ordinary(const Tile& tile, const Shape& shape,
                                         const ForwardOutputs& out) {
    u32 others = 0;
#pragma unroll 1
    for (u32 row = lane_index(); row < kTileRows<Config>; row += kWarpSize) {
      const Position at = position_of<Config>(tile, {}, row, 0);
      if (at.query < tile.live_queries) {
        others +=
            is_ordinary<Scoring>(out.maxima[ForwardOutputs::index_of(shape, at)], shape) ? 0 : 1;
      }
    }
    return __reduce_or_sync(~0U, others) == 0;
  }

  // Writes the result and any remainder, from column `First` on. Taking few columns at a time keeps
  // few rounded values in registers.
  template <u32 First = 0>
  static GPUMEM_DEVICE void store(const Result& result, const ForwardOutputs& out, auto is_stored,
                                  auto position) {
    using Half = HalfOf<Config>;
    constexpr u32 kLeft = Config::kHeadSize - First;
    constexpr u32 kWidth = Config::kWithRemainder && kLeft > 64 ? 64 : kLeft;
    RegisterTile<kWidth> part{};
    part.map([&](float, TilePlace at) { return result.values[First / 2 + at.index]; });
    const auto write = [&](const TokenArray& array) {
      part.template store<Config::kType>(is_stored, [&](u32 row) {
        const Position at = position(row);
        return array.at(at.batch, at.query, at.head) + First;
      });
    };
    write(out.result);
    if constexpr (Config::kWithRemainder) {
#pragma unroll
      for (u32 i = 0; i < kWidth / 2; i += 2) {
        const auto rounded = Half::unpack(Half::pack(part.values[i], part.values[i + 1]));
        part.values[i] -= rounded[0];
        part.values[i + 1] -= rounded[1];
      }
      write(out.remainder);
    }
    if constexpr (kWidth < kLeft) store<First + kWidth>(result, out, is_stored, position);
  }

  static GPUMEM_DEVICE void consume(Shared& shared, const Inputs& in, const ForwardOutputs& out,
                                    u32 first_row) {
    ForwardConsumer<Config> consumer(shared.stages, in, first_row);
    bool all_ordinary = true;
    const auto finish = [&](Tile tile, Result& result, const RowSummary& rows) {
      // The shuffles keep the arithmetic on addresses out of the steps that do not finish a tile.
      tile.first = warp_uniform(tile.first);
      tile.batch = warp_uniform(tile.batch);
      const auto position = [&](u32 row) {
        return position_of<Config>(tile, {}, first_row + row, 0);
      };
      const auto is_before = [&](u32 row, u32 end) {
        return (kTileRows<Config> % kWgmmaM == 0 || row < kTileRows<Config>) &&
               position(row).query < end;
      };
      RowValues shares;
      RowValues::for_each([&](TilePlace at) {
        const bool is_live = is_before(at.row(), tile.live_queries);
        shares[at] = fast_reciprocal(rows.sums[at]);
        all_ordinary &= !is_live || is_ordinary<Scoring>(rows.maxima[at], in.shape);
        if (lane_index() % 4 == 0 && is_before(at.row(), in.shape.queries)) {
          out.write_summary(in.shape, position(at.row()), is_live, rows.maxima[at], rows.sums[at]);
        }
      });
      result.map([&](float x, TilePlace at) {
        const bool is_live = !Scoring::kHasQueryLengths || is_before(at.row(), tile.live_queries);
        return is_live ? x * shares[at] : 0;
      });
      store(result, out, [&](u32 row) { return is_before(row, in.shape.queries); }, position);
      // Unless ptxas sees the lanes meet again, it keeps wgmma's descriptors out of uniform
      // registers.
      __syncwarp();
    };

#pragma unroll 1
    for (bool is_exact = false;; is_exact = true) {
      consumer.run(is_exact, true, finish);
      if (is_exact) return;
      if (!all_ordinary) atomicOr(&shared.needs_exact, 1);
      if (!needs_exact(shared)) return;
    }
  }
};

}  // namespace gpumem::kernels::attention
