"""The interpreter takes loads that Mosaic cannot lower, so running the example is not enough."""

import runpy

import pytest

import jax_gpumem as gm
from tests.helpers import F32, ROOT, needs_cuda_tools, spec


@needs_cuda_tools
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_the_example_s_loads_lower(arch):
    kernel = runpy.run_path(ROOT / "examples/pallas_side_inputs.py")["scaled_residual"]
    operands = spec(72, 64), spec(64, 192), spec(192, dtype=F32), spec(72, 192, dtype=F32)
    with gm.options(arch=arch):
        assert (
            "@mosaic_gpu" in kernel.trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
        )
