"""Transposes a matrix tile by tile. TMA moves the tiles, and deals with those at the edges."""

import math

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm

TILE = 32

SOURCE = """
#include "gpumem/fence.cuh"
#include "gpumem/tensor_copy.cuh"
using namespace gpumem;

__global__ void transpose(const __grid_constant__ TensorMap x,
                          const __grid_constant__ TensorMap out) {
  __shared__ __align__(128) float tile[kTile][kTile];
  __shared__ __align__(128) float flipped[kTile][kTile];
  __shared__ Mbarrier landed;
  const int column = blockIdx.x * kTile, row = blockIdx.y * kTile;

  if (threadIdx.x == 0) {
    landed.init(1);
    fence_mbarrier_init();
    landed.arrive_and_expect_bytes(sizeof(tile));
    // Coordinates go last axis first.
    cp_async_bulk_tensor_shared_cluster_global(tile, x, landed, {column, row});
  }
  __syncthreads();  // Nobody waits on the barrier before it is initialised.
  landed.wait(0);

  for (int i = 0; i < kTile; ++i) flipped[i][threadIdx.x] = tile[threadIdx.x][i];
  fence_async_view_proxy();  // Otherwise TMA might not see those stores.
  __syncthreads();

  if (threadIdx.x == 0) {
    cp_async_bulk_tensor_global_shared_cta(flipped, out, {row, column});
    cp_async_bulk_commit_group();
    cp_async_bulk_wait_group_read<0>();  // The tile has to outlive the store's read of it.
  }
}
"""


@jax.jit
def transpose(x: jax.Array) -> jax.Array:
    """For float32, with sides that are multiples of 4."""
    rows, columns = x.shape
    kernel = gm.cuda_kernel(
        SOURCE,
        out_shape=gm.TensorMap(jax.ShapeDtypeStruct((columns, rows), x.dtype), box=(TILE, TILE)),
        grid=(math.ceil(columns / TILE), math.ceil(rows / TILE)),
        block=TILE,
        constants={"kTile": TILE},
    )
    return kernel(gm.TensorMap(x, box=(TILE, TILE)))


if __name__ == "__main__":
    x = jax.random.normal(jax.random.key(0), (100, 260))
    on_hopper = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
    with gm.options(interpret=not on_hopper):
        np.testing.assert_array_equal(transpose(x), jnp.transpose(x))
    print("The result agrees with jax.numpy.")
