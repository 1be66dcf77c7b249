// Each query's dot product of the result with its cotangent, for the kernel that makes dQ.
//
// It is subtracted from numbers that it nearly equals, so the result's 16 bits alone would not do:
// where keys and values have a mean of twice their spread, dQ would be 7% off. The forward pass
// therefore saved what rounding took from the result, its *remainder*.
//
// Those two arrays need no shared memory of their own. Before a tile's steps, they come through the
// rings of the keys and the values, in *runs* of as many queries as a step has keys.
#pragma once

#include "attention/geometry.cuh"
#include "attention/stages.cuh"
#include "gpumem/common.cuh"
#include "gpumem/half.cuh"
#include "gpumem/reduce.cuh"
#include "gpumem/register_tile.cuh"

namespace gpumem::kernels::attention {

struct ResultMaps {
  const TensorMap& result;
  const TensorMap& remainder;
};

template <class Config>
class ResultDots {
  using Shared = Stages<Config, 2>;

 public:
  static constexpr u32 kRuns = ceil_div(Config::kTileTokens, Config::kColumns);

  static GPUMEM_DEVICE void send(Shared& shared, StageWriter<Config, 2>& writer,
                                 const ResultMaps& maps, const Tile& tile, u32 run) {
    const u32 at[] = {tile.head, tile.first + run * Config::kColumns, tile.batch};
    writer.send_first(sizeof(shared.first[0]), [&](u32 stage, Mbarrier& full) {
      load_panels(shared.first[stage], maps.result, full, at);
    });
    writer.send_second(sizeof(shared.second[0]), [&](u32 stage, Mbarrier& full) {
      load_panels(shared.second[stage], maps.remainder, full, at);
    });
  }

  static GPUMEM_DEVICE RowValues receive(const Shared& shared, StageReader<Config, 2>& reader,
                                         u32 first_row) {
    const auto& cotangent = shared.rows[reader.tile_stage()][1];
    RowValues dots{};
#pragma unroll 1
    for (u32 first = 0; first < Config::kTileTokens; first += Config::kColumns) {
      const auto& result = shared.first[reader.first.acquire()];
      const auto& remainder = shared.second[reader.second.acquire()];
      // A warp's 16 rows lie in one run.
      if (first_row + TilePlace{0}.row() - first < Config::kColumns) {
        RowValues::for_each([&](TilePlace at) {
          const u32 row = first_row + at.row();
          dots[at] = own_dot(result, remainder, row - first, cotangent, row);
        });
      }
      __syncwarp();
      reader.first.release();
      reader.second.release();
    }
    return dots.across_lanes(Sum{});
  }

 private:
  // This lane's quarter. The swizzle orders the three rows' pieces alike, so it can be ignored.
  static GPUMEM_DEVICE float own_dot(const Shared::Columns& result,
                                     const Shared::Columns& remainder, u32 row_in_run,
                                     const Shared::Rows& cotangent, u32 row) {
    float dot = 0;
#pragma unroll
    for (u32 panel = 0; panel < Shared::Rows::kPanels; ++panel) {
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        // Neighbouring rows begin with different halves, and so use different banks.
        const u32 piece = lane_index() % 8 ^ 4 * half;
        const auto x = read(result, panel, row_in_run, piece);
        const auto rest = read(remainder, panel, row_in_run, piece);
        const auto y = read(cotangent, panel, row, piece);
#pragma unroll
        for (u32 i = 0; i < 8; ++i) dot = fmaf(x[i] + rest[i], y[i], dot);
      }
    }
    return dot;
  }

  template <class TokenTile>
  static GPUMEM_DEVICE auto read(const TokenTile& tile, u32 panel, u32 row, u32 piece) {
    const auto* pieces =
        reinterpret_cast<const uint4*>(tile.rows[panel * TokenTile::kPanelRows + row]);
    const uint4 bits = pieces[piece];
    return to_floats(bit_cast<Vector<HalfOf<Config>, 8>>(bits));
  }
};

}  // namespace gpumem::kernels::attention
