// A product by cp.async and mma.sync, in which every warp both loads and multiplies (sm_80).
#pragma once

#include "gpumem/async_copy.cuh"
#include "gpumem/common.cuh"
#include "gpumem/mma_sync.cuh"
#include "gpumem/operand_tile.cuh"
#include "gpumem/ring_cursor.cuh"
#include "gpumem/shared_memory.cuh"

namespace gpumem {

// One warp's `Slabs` runs of 16 rows by `N` columns, and the operands of one step of K.
template <u32 Slabs, u32 N>
struct WarpTile {
  struct Operands {
    // A loader whose B is no OperandTile has a `read` for its fragments.
    template <class Stage, class LoaderB = int>
    GPUMEM_DEVICE void load(const Stage& stage, u32 first_row, u32 first_column, u32 step,
                            const LoaderB& loader = {}) {
#pragma unroll
      for (u32 i = 0; i < Slabs; ++i) {
        a[i].template load<typename Stage::A>(shared_address(&stage.a), first_row + i * 16, step);
      }
#pragma unroll
      for (u32 j = 0; j < N / 16; ++j) {
        const u32 first = first_column + j * 16;
        if constexpr (requires { loader.read(b[j], stage.b, first, step); }) {
          loader.read(b[j], stage.b, first, step);
        } else {
          b[j].template load<typename Stage::B>(shared_address(&stage.b), first, step);
        }
      }
    }

    MmaFragment<Operand::A> a[Slabs];
    MmaFragment<Operand::B> b[N / 16];
  };

  template <Dtype Type>
  GPUMEM_DEVICE void add(Operands& operands) {
    if constexpr (Type == Dtype::F32) {
#pragma unroll
      for (auto& fragment : operands.a) fragment.round_to_tf32();
#pragma unroll
      for (auto& fragment : operands.b) fragment.round_to_tf32();
    }
#pragma unroll
    for (u32 i = 0; i < Slabs; ++i) {
#pragma unroll
      for (u32 j = 0; j < N / 16; ++j)
        mma_sync<Type>(&sums[i][j * 8], operands.a[i], operands.b[j]);
    }
  }

  float sums[Slabs][N / 2] = {};
};

// The whole CTA calls it, each warp for its own part of the tile, from (`first_row`,
// `first_column`) on. It adds `k_blocks` blocks of K, at least one, to `tile`. On return no copy is
// in flight and no warp reads `stages`.
template <class Stage, u32 Stages, class LoaderA, class LoaderB, u32 Slabs, u32 N>
GPUMEM_DEVICE void mma_sync_main_loop(Stage (&stages)[Stages], LoaderA a, LoaderB b, u32 first_row,
                                      u32 first_column, u32 k_blocks, WarpTile<Slabs, N>& tile) {
  static_assert(Stages >= 2, "one stage is filled while another is read");
  constexpr u32 kSteps = Stage::A::kSteps;
  RingCursor<Stages> filling;
  RingCursor<Stages> reading;
  // Past the last block the groups are empty, so that one count serves every wait.
  const auto start_loading = [&](u32 k_block) {
    if (k_block < k_blocks) {
      a.load_next(stages[filling.stage].a);
      b.load_next(stages[filling.stage].b);
    }
    async_copy_commit_group();
    filling.advance();
  };
  // The barrier does two jobs: the next stage has landed, and the last may be overwritten.
  const auto await_stage = [] {
    async_copy_wait_group<Stages - 2>();
    __syncthreads();
  };

#pragma unroll 1
  for (u32 k_block = 0; k_block < Stages - 1; ++k_block) start_loading(k_block);
  await_stage();

  // Each step's operands are read while the step before is multiplied.
  typename WarpTile<Slabs, N>::Operands operands[2];
  operands[0].load(stages[0], first_row, first_column, 0, b);
#pragma unroll 1
  for (u32 k_block = 0; k_block < k_blocks; ++k_block) {
#pragma unroll
    for (u32 step = 0; step < kSteps; ++step) {
      if (step + 1 == kSteps) {
        await_stage();
        // The very last read is unused, but costs fewer registers than a branch round it.
        if (k_block + 1 < k_blocks) reading.advance();
      }
      operands[(step + 1) % 2].load(stages[reading.stage], first_row, first_column,
                                    (step + 1) % kSteps, b);
      if (step == 0) start_loading(k_block + Stages - 1);
      tile.template add<Stage::A::kType>(operands[step % 2]);
    }
  }
  __syncthreads();
}

}  // namespace gpumem
