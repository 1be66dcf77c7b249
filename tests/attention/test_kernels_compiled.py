"""What the attention kernels compile to, and which the planner picks."""

import itertools

import jax
import jax.numpy as jnp
import pytest

import jax_gpumem as gm
from jax_gpumem._ops.attention.cuda.tiling import Pass
from tests.attention.kernel_cases import CARD, Case
from tests.cuda_tools import descriptors_moved, sass_in
from tests.helpers import needs_cuda_tools, spec


def causal(i, j, *_):
    return j <= i


@needs_cuda_tools
@pytest.mark.slow
@pytest.mark.parametrize(("size", "most_spilled"), [(64, 128), (128, 0), (256, 128)])
def test_no_product_is_serialised_and_little_spills(size, most_spilled, tmp_path):
    """What does spill is in the producer, or in the code for rows that are not ordinary."""

    def step(q, k, v):
        out, pull_back = jax.vjp(
            lambda *xs: gm.dot_product_attention(*xs, is_causal=True, implementation="cuda"),
            q,
            k,
            v,
        )
        return pull_back(out)

    with gm.options(arch="sm_90a"):
        kernels = gm.inspect_kernels(step, spec(2, 4096, 8, size), *[spec(2, 4096, 2, size)] * 2)
    assert len(kernels) == (5 if size == 256 else 4)
    for kernel in kernels:
        assert kernel.warnings == ""
        assert kernel.spill_store_bytes <= most_spilled
    assert descriptors_moved(sass_in(kernels[0].cubin, tmp_path)) < 4  # The forward pass.


@pytest.mark.slow
def test_every_problem_has_a_tiling_that_fits():
    bias = jax.ShapeDtypeStruct((1, 1, 300, 4096), jnp.float32)
    for size, queries, group, biases in itertools.product(
        (8, 72, 136, 256), (1, 5, 63, 300), (1, 7, 128), (0, 1, 6)
    ):
        case = Case(
            (1, queries, 4096, group, 1, size),
            causal,
            lambda score, i, j, *biases: sum(biases, score),
            (bias,) * biases * (queries == 300),
        )
        for tiling in case.forward_kernel().tiling, *case.backward_kernels().tilings:
            assert tiling.fits(case.problem, CARD)


@pytest.mark.parametrize(
    ("batch", "keys", "parts"), [(1, 8192, 8), (1, 300, 2), (8, 8192, 2), (32, 8192, 1)]
)
def test_decoding_splits_the_keys_only_to_fill_the_card(batch, keys, parts):
    tiling = Case((batch, 1, keys, 32, 8, 128)).forward_kernel().tiling
    assert (tiling.tile_heads, tiling.parts) == (4, parts)
    assert (tiling.kind is Pass.DECODE) == (parts > 1)
