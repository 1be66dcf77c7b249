"""A kernel that updates an array in place must find that array's values in its result.

XLA may hand a custom call a slice of a larger array, as an operand or as a result, and it then
drops the alias between the two.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_gpumem as gm
from tests.accelerate.checks import assert_close
from tests.accelerate.test_rotary import by_halves, queries
from tests.helpers import BF16, F32, integers, needs_cuda_tools, on_cpu, spec
from tests.test_compiled_programs import compiled

TABLES, ROWS = integers((3, 512, 256), F32), integers((64, 256), F32, 1)
IDS = np.arange(64, dtype=np.int32) * 5


def add_rows(table):
    return table.at[IDS].add(ROWS)


def for_each(function):
    return functools.partial(lax.map, function)


def gradient_of_attention(qkv):
    def total(qkv):
        return jax.nn.dot_product_attention(*jnp.split(qkv, 3, 2)).astype(F32).sum()

    return jax.grad(total)(qkv)


def rotation_of_saved_products(weights):
    x, cos, sin = integers((2, 32, 64)) / 4, *integers((2, 32, 32), F32) / 4

    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)
    def layer(x, w):
        rotated = lax.optimization_barrier(queries(by_halves, x, w, cos, sin))
        return jnp.tanh(rotated).reshape(x.shape), None

    return jax.grad(lambda w: lax.scan(layer, x.astype(BF16), w)[0].astype(F32).sum())(weights)


PROGRAMS = {
    "a slice": (lambda x: add_rows(x[1]), TABLES),
    "a loop's slices": (for_each(lambda x: add_rows(x).sum(0)), TABLES),
    "a loop's stacked results": (for_each(lambda x: add_rows(2 * x)), TABLES),
    "attention's gradients": (for_each(gradient_of_attention), integers((2, 1, 128, 6, 64)) / 4),
    "a rotary embedding": (rotation_of_saved_products, integers((2, 64, 64)) / 16),
}
each_program = pytest.mark.parametrize(("function", "array"), PROGRAMS.values(), ids=PROGRAMS)


@needs_cuda_tools
@pytest.mark.sweep
@each_program
def test_xla_slices_neither_end_of_an_alias(function, array):
    with gm.options(arch="sm_90a", implementation="cuda"):
        text = compiled(gm.accelerate(function), spec(*array.shape, dtype=array.dtype)).as_text()
    assert re.search("jax_gpumem_launch_v1.*output_to_operand_aliasing", text)
    for body in re.findall(r"^%dynamic-slice-fusion.*?^\}", text, re.DOTALL | re.MULTILINE):
        call = re.search(r"custom-call\((.*?)\).*output_to_operand_aliasing=(.*?)\)\}", body)
        if call:
            assert "dynamic-update-slice" not in body
            operands = re.findall(r"%[\w.-]+", call[1])
            for place in re.findall(r"\((\d+),", call[2]):
                assert re.search(rf"{operands[int(place)]} = \S+ parameter\(", body)


@pytest.mark.gpu
@each_program
def test_the_values(function, array):
    with gm.options(implementation="cuda"):
        found = jax.jit(gm.accelerate(function))(array)
    assert_close(found, on_cpu(function, array), 3e-2 if array.dtype == BF16 else 0)
