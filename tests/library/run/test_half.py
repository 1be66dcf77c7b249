"""Vectors of 16-bit floats, to float32 and back."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.library.run.launching import expect

THREADS = 32
SOURCE = """
#include "gpumem/half.cuh"
using namespace gpumem;

template <class Half>
GPUMEM_DEVICE void round_trip(const Vector<float, 8>* x, void* halves, Vector<float, 8>* floats) {
  const Vector<Half, 8> rounded = from_floats<Half>(x[threadIdx.x]);
  static_cast<Vector<Half, 8>*>(halves)[threadIdx.x] = rounded;
  floats[threadIdx.x] = to_floats(rounded);
}

__global__ void convert(bool brain, const Vector<float, 8>* x, void* halves,
                        Vector<float, 8>* floats) {
  brain ? round_trip<BFloat16>(x, halves, floats) : round_trip<Float16>(x, halves, floats);
}
"""


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_vectors_round_to_nearest_even_and_widen_exactly(check, dtype):
    x = np.random.default_rng(0).normal(size=(THREADS, 8)).astype(np.float32)
    half_step = float(jnp.finfo(dtype).eps) / 2
    x[0, :6] = 1 + half_step, 1 + 3 * half_step, -np.inf, np.nan, 1e-6, 0
    rounded = x.astype(dtype)
    results = expect(rounded), expect(rounded.astype(np.float32))
    check(SOURCE, "convert", dtype is jnp.bfloat16, x, *results, block=THREADS, arch="sm_80")
