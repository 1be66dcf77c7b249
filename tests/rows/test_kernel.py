"""The row kernel's values, in the simulator or on the card."""

import jax
import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem._ops.rows import cuda
from jax_gpumem._ops.rows.cases import norms
from jax_gpumem._ops.rows.rewrite.regions import RegionFinder
from tests.accelerate.checks import EXACT, assert_close, normal, ours
from tests.gemm.conftest import place  # noqa: F401 (a fixture)
from tests.helpers import BF16, F16, F32, assert_same, integers, needs_cuda_tools
from tests.rows.programs import NORMS, inputs, layer, random_program

pytestmark = [needs_cuda_tools, pytest.mark.usefixtures("place")]


def run(function, *arguments, kernels):
    fast = gm.accelerate(function)
    assert [(x.op, x.implementation) for x in gm.explain(fast, *arguments)] == [
        ("row_fusion", "cuda")
    ] * kernels
    return jax.jit(fast, compiler_options=EXACT)(*arguments)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 75, 8), F32),
        ((37, 776), BF16),
        pytest.param((70, 136), F16, marks=pytest.mark.slow),
        pytest.param((1, 11, 768), BF16, marks=pytest.mark.slow),
        pytest.param((9, 2056), F32, marks=pytest.mark.slow),
        pytest.param((5, 8192), BF16, marks=pytest.mark.slow),
    ],
)
def test_sums_are_exact_over_several_turns(shape, dtype, monkeypatch):
    monkeypatch.setattr(cuda.RowKernel, "_resident_ctas", lambda *_: 2)
    arguments = integers(shape, dtype, 0), integers(shape, dtype, 1), integers(shape[-1:], F32)
    jax.tree.map(assert_same, run(norms.exact, *arguments, kernels=1), norms.exact(*arguments))


@pytest.mark.parametrize(
    "name", [x if i == 0 else pytest.param(x, marks=pytest.mark.slow) for i, x in enumerate(NORMS)]
)
def test_a_norm_is_as_close_to_float32_as_the_plain_program(name):
    step, arguments = layer(NORMS[name]), inputs(3, 7, 264)
    found, plain = run(step, *arguments, kernels=2), jax.jit(step, compiler_options=EXACT)
    exact = plain(*(x.astype(F32) for x in arguments))
    for ours_, theirs, wanted in zip(
        *map(jax.tree.leaves, (found, plain(*arguments), exact)), strict=True
    ):
        errors = [np.abs(np.asarray(x, np.float32) - wanted).mean() for x in (ours_, theirs)]
        assert ours_.dtype == theirs.dtype
        assert errors[0] <= 1.25 * errors[1] + 1e-5


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1032), *(pytest.param(x, marks=pytest.mark.slow) for x in [(3, 4104), (1, 2048)])],
    ids=str,
)
def test_a_few_long_rows(shape):
    def function(x, scale, offset):
        return norms.norm("layer", x, 1 + scale.astype(F32), offset)

    arguments = normal(*shape), *(normal(shape[-1], dtype=BF16, seed=i) for i in (1, 2))
    assert_close(run(function, *arguments, kernels=1), jax.jit(function)(*arguments))


def test_nan_stays_in_its_row_and_masks_and_scalars_are_read():
    def function(x, mask, weights, gain):
        kept = jax.numpy.where(mask, x, 0)
        return kept / kept.sum(-1, keepdims=True) * weights[:, None] * gain

    x, mask = 1 + np.abs(normal(9, 24)), normal(9, 24, seed=1) > 0
    x[3, mask[3].argmax()], x[4, mask[4].argmin()], mask[5] = np.nan, np.nan, False
    arguments = x, mask, normal(9), np.float32(3)
    found = run(function, *arguments, kernels=1)
    assert np.isnan(found).all(1).tolist() == [i in (3, 5) for i in range(9)]
    assert_close(found, jax.jit(function)(*arguments))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 2, 3])
def test_random_programs(seed, monkeypatch):
    monkeypatch.setattr(RegionFinder, "saves_a_pass", lambda *_: True)
    function, arguments = random_program(seed, (16, 16)), inputs(16, 16, dtype=F32)
    assert ours(gm.accelerate(function), *arguments)["rows"]
    found = jax.jit(gm.accelerate(function), compiler_options=EXACT)(*arguments)
    assert_close(found, jax.jit(function, compiler_options=EXACT)(*arguments), 1e-2)
