"""Reverses each row of a matrix, fetching it into shared memory with `cp.async`."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm

SOURCE = """
#include "gpumem/async_copy.cuh"

__global__ void reverse_rows(const float* x, float* out) {
  __shared__ __align__(16) float row[kColumns];
  const int start = blockIdx.x * kColumns;
  gpumem::async_copy<16>(&row[4 * threadIdx.x], &x[start + 4 * threadIdx.x]);
  gpumem::async_copy_wait_all();  // This thread's four elements have landed,
  __syncthreads();                // and now so have everyone's.
  for (int i = threadIdx.x; i < kColumns; i += blockDim.x) out[start + i] = row[kColumns - 1 - i];
}
"""


@jax.jit
def reverse_rows(x: jax.Array) -> jax.Array:
    """For float32 rows of up to 4096 elements, a multiple of 4."""
    rows, columns = x.shape
    kernel = gm.cuda_kernel(
        SOURCE, out_shape=x, grid=rows, block=columns // 4, constants={"kColumns": columns}
    )
    return kernel(x)


if __name__ == "__main__":
    x = jax.random.normal(jax.random.key(0), (100, 512))
    on_hopper = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
    with gm.options(interpret=not on_hopper):
        np.testing.assert_array_equal(reverse_rows(x), jnp.flip(x, axis=1))
    print("The result agrees with jax.numpy.")
