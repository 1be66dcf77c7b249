"""Attention from the library's parts: two chained products, with a running softmax in registers.

`gm.dot_product_attention` adds a persistent grid, any mask, and gradients to the same parts.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm

TOKENS = 128

SOURCE = """
#include "gpumem/fast_math.cuh"
#include "gpumem/load_ab.cuh"
#include "gpumem/pipeline.cuh"
#include "gpumem/register_tile.cuh"
using namespace gpumem;

constexpr u32 kStages = 3, kConsumerWarps = 8, kByHead = 1;
using Alone = ClusterGrid<1, 1>;
using Tokens = OperandTile<Dtype::BF16, Major::K, kTokens, 128, /*DepthBytes=*/2 * kFeatures>;
using Ring = Pipeline<kStages, kConsumerWarps, Alone>;
using Loader = TmaTileLoader<Operand::B, Tokens, Alone, kByHead>;

struct Shared {
  Tokens queries;
  OperandStage<Tokens, Tokens> stages[kStages];  // Keys and values.
  Ring ring;
  Mbarrier queries_landed;
};

__global__ __launch_bounds__(384, 1) void attention(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
    const __grid_constant__ TensorMap v, u32 length, float scale, u16* out) {
  Shared& shared = *external_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.queries_landed.init(1);
    shared.ring.init();
  }
  __syncthreads();

  // Causal blocks that see the most keys start first.
  const u32 first_query = (gridDim.x - 1 - blockIdx.x) * kTokens, head = blockIdx.y;
  const u32 end = kCausal ? first_query + 1 : length, warp = warp_index();
  if (warp >= kConsumerWarps) {
    warpgroup_release_registers<24>();
    if (warp > kConsumerWarps || !elect_one_sync()) return;
    shared.queries_landed.arrive_and_expect_bytes(sizeof(Tokens));
    Loader(q).load(shared.queries, shared.queries_landed, {.n = first_query, .batch = {head}}, 0);
    Ring::Producer producer(shared.ring);
    for (u32 key = 0; key < end; key += kTokens) {
      const u32 stage = producer.acquire();
      Mbarrier& full = producer.full(stage);
      full.arrive_and_expect_bytes(2 * sizeof(Tokens));
      Loader(k).load(shared.stages[stage].a, full, {.n = key, .batch = {head}}, 0);
      Loader(v).load(shared.stages[stage].b, full, {.n = key, .batch = {head}}, 0);
    }
    return;
  }

  // Each warpgroup takes 64 queries, and its softmax runs while the other multiplies.
  warpgroup_claim_registers<240>();
  const u32 first_row = warp / kWarpsPerWarpgroup * kWgmmaM, query = first_query + first_row;
  Ring::Consumer consumer(shared.ring);
  RegisterTile<kFeatures> sums{};
  RowValues peak{-kInfinity, -kInfinity}, total{};
  scale *= kLog2e;
  shared.queries_landed.wait(0);
  for (u32 key = 0; key < end; key += kTokens) {
    const auto& [keys, values] = shared.stages[consumer.acquire()];
    RegisterTile<kTokens> scores;
    wgmma_start(scores, shared.queries, first_row, keys, /*accumulate=*/false);
    wgmma_wait<0>(scores);
    if (key + kTokens >= end) {
      const auto sees = [&](u32 i, u32 j) { return key + j < (kCausal ? query + i + 1 : length); };
      scores.mask(sees, -kInfinity);
    }

    const RowValues block_peak = scores.row_max();
    RowValues decay;
    RowValues::for_each([&](TilePlace row) {
      const float highest = fmaxf(peak[row], block_peak[row] * scale);
      decay[row] = fast_exp2(peak[row] - highest);
      peak[row] = highest;
    });
    scores.map([&](float x, TilePlace at) { return fast_exp2(x * scale - peak[at]); });
    const RowValues block_total = scores.row_sum();
    RowValues::for_each([&](TilePlace at) { total[at] = total[at] * decay[at] + block_total[at]; });

    auto weights = scores.as_operand<Dtype::BF16>();
    sums.scale_rows(decay);
    wgmma_start(sums, weights, values.transposed(), /*accumulate=*/true);
    wgmma_wait<0>(sums);
    consumer.release();
  }
  sums.map([&](float x, TilePlace at) { return x * fast_reciprocal(total[at]); });
  u16* rows = out + (u64{head} * length + query) * kFeatures;
  if (query < length) sums.store<Dtype::BF16>(rows, kFeatures, length - query);
}
"""


@functools.partial(jax.jit, static_argnames="causal")
def attention(q: jax.Array, k: jax.Array, v: jax.Array, causal: bool = False) -> jax.Array:
    """Takes bfloat16 arrays of [heads, tokens, features], with 64 or 128 features."""
    heads, length, features = q.shape
    if features not in (64, 128) or not q.shape == k.shape == v.shape:
        raise ValueError(f"expected one shape with 64 or 128 features; got {q.shape}, {k.shape}")
    kernel = gm.cuda_kernel(
        SOURCE,
        out_shape=q,
        grid=(math.ceil(length / TOKENS), heads),
        block=384,
        shared_bytes="sizeof(Shared)",
        constants={"kTokens": TOKENS, "kFeatures": features, "kCausal": causal},
    )
    maps = (gm.TensorMap(x, (1, TOKENS, 64), swizzle=128) for x in (q, k, v))
    return kernel(*maps, length, features**-0.5)


if __name__ == "__main__":
    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 200, 128), jnp.bfloat16)
    has_hopper = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
    with gm.options(interpret=not has_hopper):
        result = attention(q, k, v, causal=True)
    # To jax.nn, these heads are a batch of single heads.
    wide = (x[:, :, None].astype(jnp.float32) for x in (q, k, v))
    expected = jax.nn.dot_product_attention(*wide, is_causal=True)[:, :, 0]
    np.testing.assert_allclose(result.astype(jnp.float32), expected, atol=0.02)
    print("The result agrees with jax.numpy.")
