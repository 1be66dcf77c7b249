"""The cluster softmax in examples/, on the rows and shapes that its own check leaves out."""

import runpy

import jax.numpy as jnp
import pytest

from tests.helpers import ROOT

softmax = runpy.run_path(ROOT / "examples/05_cluster_softmax.py")["softmax"]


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
