"""The cluster softmax in examples/, on the rows and shapes that its own check leaves out."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from tests.helpers import ROOT, needs_cuda_tools
from tests.library.run.conftest import has_card_for

softmax = runpy.run_path(ROOT / "examples/05_cluster_softmax.py")["softmax"]


@needs_cuda_tools
@pytest.mark.parametrize(("cluster", "threads"), [(1, 32), (3, 96)])
def test_masked_huge_and_invalid_rows_agree_with_jax(cluster, threads):
    x = 3 * np.random.default_rng(0).normal(size=(8, 1200))
    largest = float(jnp.finfo(jnp.bfloat16).max)
    x[1, :1100] = -np.inf
    x[2] *= 1e30
    x[3] = -largest
    x[4, :2] = largest, -largest
    x[5], x[6, 700], x[7, 700] = -np.inf, np.inf, np.nan  # JAX makes these rows NaN.
    x = jnp.asarray(x, jnp.bfloat16)
    with gm.options() if has_card_for("sm_90a") else gm.options(arch="sm_90a", interpret=True):
        actual = softmax(x, cluster, threads)
    expected = jax.nn.softmax(x.astype(jnp.float32))
    np.testing.assert_allclose(actual.astype(jnp.float32), expected, rtol=1.01 * 2**-8)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "message"),
    [
        ((2, 64), jnp.float16, {}, "bfloat16 matrix; got float16"),
        ((64,), jnp.bfloat16, {}, r"bfloat16 matrix; got bfloat16\[64\]"),
        ((2, 72), jnp.bfloat16, {}, "multiple of 64 up to 917504; got 72"),
        ((2, 0), jnp.bfloat16, {}, "got 0"),
        ((1, 2**17), jnp.bfloat16, {"cluster": 1}, "up to 114688; got 131072"),
        ((2, 64), jnp.bfloat16, {"threads": 48}, "multiple of 32; got 48"),
    ],
)
def test_refuses_what_it_cannot_take(shape, dtype, options, message):
    with pytest.raises(ValueError, match=message):
        softmax(jnp.zeros(shape, dtype), **options)
