"""The kernel of ffi/kernels/gemm/sum_parts.cuh."""

import math

import jax

from jax_gpumem._cuda.buffer_kernel import BufferKernel, ceil_div
from jax_gpumem._cuda.type_names import OWN_TYPE_NAMES
from jax_gpumem._gemm.arrangement import Stack

# CTAs are small, so that a small result still spreads over many SMs.
_THREADS = 128


def sum_parts(workspace: jax.Array, result: Stack) -> jax.Array:
    """Adds the parts in order. XLA may reorder a reduction, or copy each part to add it."""
    out = jax.ShapeDtypeStruct(result.shape, result.dtype)
    width = math.gcd(out.size, 4)
    kernel = BufferKernel(
        header="gemm/sum_parts.cuh",
        type=f"SumParts<{OWN_TYPE_NAMES[out.dtype.name]}, {width}, {_THREADS}>",
        shape=(out.size, len(workspace)),
        blocks=ceil_div(out.size, width * _THREADS),
        threads=_THREADS,
    )
    return kernel(workspace, out=out)
