"""Runs an op of the table under a transformation, and compares it with its reference."""

import functools
import re

import jax
import numpy as np

from tests.helpers import assert_same, on_cpu


def program_of(op, transform, implementation, devices=None):
    call = functools.partial(op.call, implementation=implementation)
    return transform(op.program(call, devices))


def check(op, transform, implementation, devices=None):
    """Returns the text of the program that it ran, or of an eager one under `jit`."""
    devices = devices or jax.devices()[:2]
    with jax.default_device(devices[0]):
        program = program_of(op, transform, implementation, devices)
        lowered = jax.jit(program.function).lower(*program.inputs)
        run = program.function if program.is_eager else lowered.compile()
        found = jax.block_until_ready(run(*jax.device_put(program.inputs)))
    assert_close(found, expected(op, transform, len(devices)), op.tolerance)
    return lowered.as_text()


@functools.cache
def expected(op, transform, device_count=1):
    program = transform(op.program(op.reference, jax.devices("cpu")[:device_count]))
    return on_cpu(program.function, *program.inputs)


def assert_close(found, wanted, tolerance):
    close = functools.partial(np.testing.assert_allclose, rtol=0, atol=tolerance, strict=True)
    jax.tree.map(close if tolerance else assert_same, found, wanted)


def work_left_to_xla(op, text):
    return re.findall(rf"(?:stablehlo|chlo)\.({op.replaces})\b", text)
