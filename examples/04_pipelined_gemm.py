"""A small GEMM from the library's parts: one warp loads, while a warpgroup multiplies and stores.

`gm.matmul` adds clusters, a persistent grid and a second warpgroup to the same parts.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm

TILE = 128

SOURCE = """
#include "gpumem/load_ab.cuh"
#include "gpumem/pipeline.cuh"
#include "gpumem/tile_store.cuh"
#include "gpumem/wgmma_epilogue.cuh"
#include "gpumem/wgmma_main_loop.cuh"
using namespace gpumem;

constexpr u32 kStages = 4, kSlabs = kTile / kWgmmaM, kNoBatch = 0;
using Alone = ClusterGrid<1, 1>;
using TileA = OperandTile<Dtype::BF16, Major::K, kTile>;
using TileB = OperandTile<Dtype::BF16, Major::MN, kTile>;
using Ring = Pipeline<kStages, kWarpsPerWarpgroup, Alone>;
using Store = TmaChunkStore<Dtype::F32, /*Buffers=*/2, kNoBatch>;

struct Shared {
  OperandStage<TileA, TileB> stages[kStages];
  Store::Staging staging[kWarpsPerWarpgroup];
  Ring ring;
};

__global__ void gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                     u32 m, u32 n, u32 k, const __grid_constant__ TensorMap c) {
  Shared& shared = *external_memory<Shared>();
  if (threadIdx.x == 0) shared.ring.init();
  __syncthreads();

  const WorkTile tile{.m = blockIdx.y * kTile, .n = blockIdx.x * kTile};
  const u32 k_blocks = ceil_div(k, TileA::kBlockK);
  const u32 warp = warp_index();
  if (warp == kWarpsPerWarpgroup) {
    // The producer runs ahead, as far as there are free stages.
    Ring::Producer producer(shared.ring);
    const TmaTileLoader<Operand::A, TileA, Alone, kNoBatch> load_a(a);
    const TmaTileLoader<Operand::B, TileB, Alone, kNoBatch> load_b(b);
    for (u32 i = 0; i < k_blocks; ++i) load_AB(producer, shared.stages, load_a, load_b, tile, i);
  } else {
    Ring::Consumer consumer(shared.ring);
    WgmmaAccumulator<kTile> sums[kSlabs];
    wgmma_main_loop(consumer, shared.stages, /*first_row=*/0, k_blocks, sums, [] {});

    const Store store(c, m, n, shared.staging[warp]);
    WgmmaEpilogue<Store, kTile, kSlabs, /*Held=*/0> epilogue(store, /*first_row=*/0);
    epilogue.take(sums, tile);
    epilogue.drain();
  }
}
"""


@jax.jit
def gemm(a: jax.Array, b: jax.Array) -> jax.Array:
    """bfloat16 operands, with rows that are multiples of 8, give a float32 product."""
    (m, k), (_, n) = a.shape, b.shape
    # The rows of every box are 128 bytes, which is the width of the swizzle.
    kernel = gm.cuda_kernel(
        SOURCE,
        out_shape=gm.TensorMap(jax.ShapeDtypeStruct((m, n), jnp.float32), (16, 32), swizzle=128),
        grid=(math.ceil(n / TILE), math.ceil(m / TILE)),
        block=128 + 32,
        shared_bytes="sizeof(Shared)",
        constants={"kTile": TILE},
    )
    maps = gm.TensorMap(a, (TILE, 64), swizzle=128), gm.TensorMap(b, (64, 64), swizzle=128)
    return kernel(*maps, m, n, k)


if __name__ == "__main__":
    # Small integers, whose products sum exactly in any order.
    a = jax.random.randint(jax.random.key(0), (300, 1000), -3, 4).astype(jnp.bfloat16)
    b = jax.random.randint(jax.random.key(1), (1000, 520), -3, 4).astype(jnp.bfloat16)
    on_hopper = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
    with gm.options(interpret=not on_hopper):
        np.testing.assert_array_equal(
            gemm(a, b), jnp.matmul(a, b, preferred_element_type=jnp.float32)
        )
    print("The result agrees with jax.numpy.")
