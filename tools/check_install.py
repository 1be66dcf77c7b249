"""Checks an installed package.

The argument is "cuda", or words from the reason why the package should lack that. It compiles with
whichever NVRTC was installed, so it serves the cuda12 extra as well as cuda13.
"""

import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp

import jax_gpumem as gm
from jax_gpumem._cuda import nvrtc

# Each header comes from another of NVIDIA's wheels.
USER_KERNEL = """
#include <cuda_bf16.h>
#include <mma.h>
#include <cuda/std/version>
__global__ void one(__nv_bfloat16* y) { *y = __float2bfloat16(1.0f); }
"""


def main(expected: str) -> None:
    assert "site-packages" in gm.__file__, gm.__file__
    assert Path(gm.__file__).with_name("bench").joinpath("_example_models/steps.py").is_file()
    assert (gm.matmul(jnp.ones((3, 4)), jnp.ones((4, 5))) == 4).all()

    large = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    with gm.options(arch="sm_90a"), warnings.catch_warnings(record=True):
        (entry,) = gm.explain(gm.matmul, large, large)
        lowered = jax.jit(gm.matmul).trace(large, large).lower(lowering_platforms=("cuda",))
    assert expected == entry.implementation or expected in entry.reason, entry
    assert ("jax_gpumem_launch" in lowered.as_text()) == (expected == "cuda")
    assert ("mosaic_gpu" in lowered.as_text()) == (expected != "cuda")
    if expected == "cuda":
        check_cuda_s_headers()
    print(f"  works; on an H100, {entry.implementation}: {entry.reason}")


def check_cuda_s_headers() -> None:
    # A toolkit on this machine must not make up for a wheel that the extra lacks.
    folders = nvrtc.cuda_header_dirs()
    assert all("site-packages" in folder for folder in folders), folders
    kernel = gm.cuda_kernel(USER_KERNEL, out_shape=jnp.zeros(1, jnp.bfloat16), grid=1, block=1)
    with gm.options(arch="sm_90a"):
        jax.jit(kernel).trace().lower(lowering_platforms=("cuda",))
    print(f"  compiles with NVRTC {'.'.join(map(str, nvrtc.version()))}")


if __name__ == "__main__":
    main(sys.argv[1])
