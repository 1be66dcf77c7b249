"""Scales a matrix by several factors. A cluster reads each tile once, into all of its blocks."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm

TILE_ROWS = 16

SOURCE = """
#include "gpumem/cluster.cuh"
#include "gpumem/fence.cuh"
#include "gpumem/tensor_copy.cuh"
using namespace gpumem;

// A cluster lies along x, with one block for each factor. Its tile is the blockIdx.y-th.
__global__ void scale(const __grid_constant__ TensorMap x, const float* factors, float* out) {
  __shared__ __align__(128) float tile[kTileSize];
  __shared__ Mbarrier landed;
  const u32 rank = block_rank_in_cluster();

  if (threadIdx.x == 0) {
    landed.init(1);
    fence_mbarrier_init();
    landed.arrive_and_expect_bytes(sizeof(tile));
  }
  __syncwarp();
  cluster_sync();  // Every block's barrier is ready before the copy can credit it.

  if (rank == 0 && threadIdx.x == 0) {
    const int row = blockIdx.y * kTileRows;
    const u16 everyone = (1 << gridDim.x) - 1;
    cp_async_bulk_tensor_shared_cluster_global_multicast(tile, x, landed, {0, row}, everyone);
  }
  landed.wait(0);

  float* mine = out + (rank * gridDim.y + blockIdx.y) * kTileSize;
  for (int i = threadIdx.x; i < kTileSize; i += blockDim.x) mine[i] = factors[rank] * tile[i];
  __syncwarp();
  cluster_sync();  // The sender stays until its copy has landed everywhere.
}
"""


@jax.jit
def scale(x: jax.Array, factors: jax.Array) -> jax.Array:
    """For float32: up to 8 factors, and up to 256 columns."""
    rows, columns = x.shape
    if rows % TILE_ROWS:
        raise ValueError(f"the rows must be a multiple of {TILE_ROWS}; got {rows}")
    kernel = gm.cuda_kernel(
        SOURCE,
        out_shape=jax.ShapeDtypeStruct((len(factors), rows, columns), x.dtype),
        grid=(len(factors), rows // TILE_ROWS),
        cluster=len(factors),
        block=128,
        constants={"kTileRows": TILE_ROWS, "kTileSize": TILE_ROWS * columns},
    )
    return kernel(gm.TensorMap(x, box=(TILE_ROWS, columns)), factors)


if __name__ == "__main__":
    x = jax.random.normal(jax.random.key(0), (160, 64))
    factors = jnp.array([2.0, -1.0, 0.5, 3.0])
    on_hopper = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
    with gm.options(interpret=not on_hopper):
        np.testing.assert_array_equal(scale(x, factors), factors[:, None, None] * x)
    print("The result agrees with jax.numpy.")
