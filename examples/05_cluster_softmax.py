"""A softmax that reads each row once, however long: a cluster's blocks hold it between them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm

LONGEST_PART = 112 * 1024  # These elements nearly fill a block's shared memory.

SOURCE = """
#include <cfloat>
#include "gpumem/bulk_copy.cuh"
#include "gpumem/fast_math.cuh"
#include "gpumem/half.cuh"
#include "gpumem/reduce.cuh"
using namespace gpumem;

__device__ float exp_of(float x) { return fast_exp2(x * kLog2e); }

// Of some elements: the largest, and the sum of exp(element - largest).
struct Total {
  float max = -FLT_MAX;  // It starts finite, since -inf minus -inf would be NaN.
  float sum = 0;
};

__device__ Total merge(Total a, Total b) {
  const float max = fmaxf(a.max, b.max);
  return {max, a.sum * exp_of(a.max - max) + b.sum * exp_of(b.max - max)};
}

constexpr u32 kVectors = kPartSize / 8;

struct Shared {
  Vector<BFloat16, 8> part[kVectors];
  Mbarrier landed;
  ClusterReduction<Total, kThreads / kWarpSize, kClusterSize> row;
};

// A cluster takes a row, and each of its blocks a part of that.
__global__ __launch_bounds__(kThreads) void softmax(const BFloat16* x, BFloat16* out) {
  auto& [part, landed, row] = *external_memory<Shared>();
  const u64 start = u64{blockIdx.x} * kPartSize;

  if (threadIdx.x == 0) {
    landed.init(1);
    row.init();
    landed.arrive_and_expect_bytes(sizeof(part));
    cp_async_bulk_shared_cluster_global(part, x + start, sizeof(part), landed);
  }
  __syncwarp();
  cluster_sync_shared();  // Every block is ready for the reduction before any sends to it.
  landed.wait(0);

  Total mine;
#pragma unroll 4
  for (u32 i = threadIdx.x; i < kVectors; i += kThreads) {
    for (float value : to_floats(part[i]).elements) mine.max = fmaxf(mine.max, value);
  }
#pragma unroll 4
  for (u32 i = threadIdx.x; i < kVectors; i += kThreads) {
    for (float value : to_floats(part[i]).elements) mine.sum += exp_of(value - mine.max);
  }
  const Total total = row.reduce(mine, merge);

  const float log_sum = fast_log2(total.sum);  // Dividing in the exponent saves an instruction.
#pragma unroll 4
  for (u32 i = threadIdx.x; i < kVectors; i += kThreads) {
    auto values = to_floats(part[i]);
    for (float& value : values.elements) value = fast_exp2((value - total.max) * kLog2e - log_sum);
    part[i] = from_floats<BFloat16>(values);
  }
  fence_async_view_proxy();
  __syncthreads();
  if (threadIdx.x == 0) {
    cp_async_bulk_global_shared_cta(out + start, part, sizeof(part));
    cp_async_bulk_commit_group();
    cp_async_bulk_wait_group_read<0>();  // Shared memory must outlive the copy's read of it.
  }
}
"""


@functools.partial(jax.jit, static_argnames=("cluster", "threads"))
def softmax(x: jax.Array, cluster: int = 8, threads: int = 256) -> jax.Array:
    """Along the rows of a bfloat16 matrix, with `cluster` blocks of `threads` to each."""
    if x.ndim != 2 or x.dtype != jnp.bfloat16:
        raise ValueError(f"x must be a bfloat16 matrix; got {x.dtype}{list(x.shape)}")
    rows, columns = x.shape
    step, longest = 8 * cluster, LONGEST_PART * cluster
    if columns % step or not step <= columns <= longest:
        raise ValueError(f"the columns must be a multiple of {step} up to {longest}; got {columns}")
    if threads % 32:
        raise ValueError(f"the threads must be a multiple of 32; got {threads}")
    kernel = gm.cuda_kernel(
        SOURCE,
        out_shape=x,
        grid=rows * cluster,
        cluster=cluster,
        block=threads,
        shared_bytes="sizeof(Shared)",
        constants={"kPartSize": columns // cluster, "kClusterSize": cluster, "kThreads": threads},
    )
    return kernel(x)


if __name__ == "__main__":
    x = 3 * jax.random.normal(jax.random.key(0), (2, 32768), jnp.bfloat16)
    x = x.at[0, 5000:].set(-jnp.inf)  # This masks whole blocks, as attention would.
    on_hopper = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
    with gm.options(interpret=not on_hopper):
        expected = jax.nn.softmax(x.astype(jnp.float32))
        np.testing.assert_allclose(softmax(x).astype(jnp.float32), expected, rtol=2**-7)
    print("The result agrees with jax.numpy.")
