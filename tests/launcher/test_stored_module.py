"""A module that release 0.1.0 exported for sm_90a, with JAX 0.11.2. Never make it afresh."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from tests.helpers import assert_same, integers, needs_cuda_tools, on_cpu

pytestmark = [needs_cuda_tools, pytest.mark.xdist_group("launcher")]

SHAPES = (72, 136), (136, 200), (2, 9, 11, 8), (3, 3, 8, 16)
OPERANDS = [integers(shape, seed=seed) for seed, shape in enumerate(SHAPES)]


def what_it_computes(a, b, image, weights):
    """Its three kernels have every kind of parameter between them."""
    numbers = "NHWC", "HWIO", "NHWC"
    convolved = jax.lax.conv_general_dilated(image, weights, (1, 1), "SAME", None, None, numbers)
    return jnp.matmul(a, b), convolved, jnp.transpose(a)


@pytest.fixture
def module():
    stored = Path(__file__).with_name("version_1.jax_export")
    return jax.export.deserialize(bytearray(stored.read_bytes()))


def for_the_fake_driver(module):
    return dataclasses.replace(module, platforms=("cpu",))


def of_version_2(module):
    stored = module.mlir_module_serialized
    assert stored.count(b"jax_gpumem_launch_v1") == 1
    renamed = stored.replace(b"jax_gpumem_launch_v1", b"jax_gpumem_launch_v2")
    return dataclasses.replace(module, mlir_module_serialized=renamed)


def test_the_launcher_still_takes_it(driver, module):
    """The fake driver reads the sizes of the parameters from the real cubins."""
    jax.block_until_ready(for_the_fake_driver(module).call(*OPERANDS))
    calls = driver.take_calls()
    assert len(calls["cuLaunchKernelEx"]) == 3
    (patches,) = calls["cuTensorMapEncodeIm2col"]
    assert (patches["extents"], patches["lower"]) == ([8, 11, 9, 2], [-1, -1])
    extents = [call["extents"] for call in calls["cuTensorMapEncodeTiled"]]
    assert all(shape in extents for shape in ([136, 72], [200, 136], [200, 72]))


def test_an_unknown_version_is_an_error_that_names_it(driver, module):
    with pytest.raises(jax.errors.JaxRuntimeError, match="jax_gpumem_launch_v2"):
        jax.block_until_ready(of_version_2(for_the_fake_driver(module)).call(*OPERANDS))
    assert not driver.take_calls()
    jax.block_until_ready(for_the_fake_driver(module).call(*OPERANDS))
    assert len(driver.take_calls()["cuLaunchKernelEx"]) == 3


@pytest.mark.gpu
def test_its_values_on_the_card_after_an_unknown_version(module):
    with pytest.raises(jax.errors.JaxRuntimeError, match="jax_gpumem_launch_v2"):
        jax.block_until_ready(of_version_2(module).call(*OPERANDS))
    assert_same(module.call(*OPERANDS), on_cpu(what_it_computes, *OPERANDS))
