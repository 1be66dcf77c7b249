"""Runs a test's kernel on the card if that can, and otherwise in the simulator."""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem._card import Card
from tests.helpers import on_cpu
from tests.library.run.launching import KERNELS, Written

# For each architecture, the major compute capabilities that run it.
MAJORS = {"sm_80": range(8, 100), "sm_90a": [9], "sm_100a": [10]}


def has_card_for(arch):
    card = Card.present()
    return card is not None and card.compute_capability[0] in MAJORS[arch]


@pytest.fixture
def launch(monkeypatch):
    """Returns the final contents of the `Written` arguments.

    `missing` names anything but a card that the kernel needs and this machine lacks; the kernel is
    then only compiled. Other keywords go to `gm.cuda_kernel`.
    """
    if sys.platform != "linux":
        pytest.skip("CUDA's tools need Linux")
    monkeypatch.setenv("JAX_GPUMEM_BARRIER_TIMEOUT_MS", "5000")

    def run(source, name, *args, arch="sm_90a", missing=None, grid=1, block=128, **keywords):
        written = [i for i, arg in enumerate(args) if isinstance(arg, Written)]
        values = [arg.initial() if isinstance(arg, Written) else arg for arg in args]
        arrays = {i: x for i, x in enumerate(values) if isinstance(x, np.ndarray | gm.TensorMap)}

        @jax.jit
        def call(arrays):
            return gm.cuda_kernel(
                source,
                name,
                out_shape=[args[i].before for i in written],
                aliases={position: result for result, position in enumerate(written)},
                grid=grid,
                block=block,
                include_dirs=[KERNELS],
                **keywords,
            )(*(arrays.get(i, x) for i, x in enumerate(values)))

        with jax.enable_x64(True), warnings.catch_warnings():
            warnings.filterwarnings("error", "NVRTC")
            warnings.filterwarnings("ignore", "(?s)NVRTC.*Stack size")  # Recursion does this.
            # The barrier timeout's call does this.
            warnings.filterwarnings("ignore", "(?s)NVRTC.*wgmma.mma_async instructions are serial")
            if missing:
                with gm.options(arch=arch):
                    call.trace(arrays).lower(lowering_platforms=("cuda",))
                pytest.skip(f"compiled for {arch}, but running needs {missing}")
            if has_card_for(arch):
                return [np.asarray(result) for result in call(arrays)]
            with gm.options(arch=arch, interpret=True):
                return on_cpu(call, arrays)

    return run


@pytest.fixture
def check(launch):
    """Launches, and compares every element of each argument that came from `expect`."""

    def exact(x):
        # NumPy finds NaN only in its own types, and float64 would round a 64-bit integer.
        return x.astype(np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x

    def run(source, name, *args, **keywords):
        written = [arg for arg in args if isinstance(arg, Written)]
        assert any(arg.expected is not None for arg in written)
        for arg, actual in zip(written, launch(source, name, *args, **keywords), strict=True):
            if arg.expected is not None:
                np.testing.assert_array_equal(exact(actual), exact(arg.expected), strict=True)

    return run
