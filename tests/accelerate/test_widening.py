"""In a kernel, the 16-bit arithmetic of a folded epilogue is done in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_gpumem as gm
from jax_gpumem._epilogue.widening import widened
from jax_gpumem._rules.partition.evaluate import evaluate
from tests.accelerate.checks import W, X, compare, normal
from tests.helpers import BF16, F16, F32, spec


def in_a_kernel(epilogue, dtype, sums, operand):
    """What it computes from the float32 product, before it rounds to store."""
    fn = gm.accelerate(lambda x, w, y: epilogue(x @ w, y))
    shapes = spec(8, 16, dtype=dtype), spec(16, 16, dtype=dtype), spec(8, 16, dtype=dtype)
    (equation,) = jax.make_jaxpr(fn)(*shapes).eqns
    expression = widened(equation.params["epilogue"].extraction.expression)
    arrays = jnp.full((8, 16), sums, F32), jnp.full((8, 16), operand, dtype)
    (result,) = evaluate(expression, arrays[:1], arrays[1:])
    return result[0, 0].item()


ABOVE_ONE = 1 + 2**-12  # It is 1 in either 16-bit type.


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_arithmetic_is_not_rounded(dtype):
    assert in_a_kernel(lambda p, y: (p - y) * 4096, dtype, ABOVE_ONE, 1) == 1
    assert in_a_kernel(lambda p, y: (p + y) - y, dtype, 1, 4096) == 1


def test_float16_does_not_overflow_on_the_way():
    assert in_a_kernel(lambda p, y: p * y / y, F16, 1024, 1024) == 1024


@pytest.mark.parametrize(
    ("epilogue", "expected"),
    [
        (lambda p, y: jnp.where(p > y, y + y, y), 1),
        (lambda p, y: jnp.where(p * y == y, y + y, y), 2),
        (lambda p, y: jnp.ceil(p * y), 1),
        (lambda p, y: jnp.sign(p * y) * lax.rem(p, y), 0),
        (lambda p, y: (2 * y - p / 2 - 0.5).astype(np.int32).astype(BF16), 1),
        (lambda p, y: lax.bitcast_convert_type(lax.bitcast_convert_type(p, np.int16), BF16) * y, 1),
    ],
    ids=["greater", "equal", "ceil", "rem", "to an integer", "bitcast"],
)
def test_a_discontinuous_op_sees_a_rounded_argument(epilogue, expected):
    assert in_a_kernel(epilogue, BF16, ABOVE_ONE, 1) == expected


def test_the_caller_s_own_cast_still_rounds():
    assert in_a_kernel(lambda p, y: (p * y).astype(BF16).astype(F32) - y, F32, ABOVE_ONE, 1) == 0


def test_a_float32_product_can_be_split_into_a_rounded_part_and_the_rest():
    def rest(p, y):
        return (p - p.astype(BF16).astype(F32)) * y

    assert in_a_kernel(rest, F32, ABOVE_ONE, 4096) == 1


def test_xla_runs_the_original_computation_where_no_kernel_does():
    def fn(x, w, bias):
        return jax.nn.gelu(x @ w + bias)

    args = X.astype(BF16), W.astype(BF16), normal(16, dtype=BF16)
    assert compare(fn, *args, tolerance=0) == {"fused": 1}
