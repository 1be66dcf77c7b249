"""Checks an installed package. The argument is "cuda", or the reason why it should lack that."""

import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp

import jax_gpumem as gm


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
    print(f"  works; on an H100, {entry.implementation}: {entry.reason}")


if __name__ == "__main__":
    main(sys.argv[1])
