"""The contract suite's fp8 ops."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_gpumem as gm
from tests.contract.op import SMOOTH, Op, both, signs
from tests.contract.transformations import BASIC
from tests.fp8 import reference as fp8
from tests.helpers import F32, integers
from tests.ragged import reference as ragged


def dequantized(values, scales):
    return values.astype(F32) * jnp.repeat(scales, values.shape[-1] // scales.shape[-1], -1)


def quantized_rows(x):
    scales = abs(x).max(-1, keepdims=True) * np.float32(1 / 448)
    return (x / scales).astype(fp8.E4M3), scales


(A, A_SCALES), (B, B_SCALES) = (
    fp8.operand((5, 256), fp8.STRIP),
    fp8.operand((8, 256), fp8.ROW, seed=1),
)
EXPERTS, EXPERTS_SCALES = fp8.operand((3, 8, 256), fp8.STRIP, seed=2)
# The largest fp8 value is 7 * 64, so scaling sevens to it is exact.
SEVENS = tuple(7 * x for x in signs((16, 32), (32, 16), dtype=F32))
OPS = [
    Op(
        "quantize",
        (SEVENS[0] * 2 ** integers((16, 1), F32),),
        partial(gm.quantize, block_shape=fp8.ROW),
        quantized_rows,
        BASIC,
        differentiable=(),
    ),
    Op(
        "scaled_matmul",
        (A, B, A_SCALES, B_SCALES),
        gm.scaled_matmul,
        lambda a, b, a_scales, b_scales: dequantized(a, a_scales) @ dequantized(b, b_scales).T,
        BASIC,
        differentiable=(),
    ),
    Op(
        "scaled_ragged_dot",
        (A, EXPERTS, A_SCALES, EXPERTS_SCALES, np.int32([1, 0, 3])),
        gm.scaled_ragged_dot,
        lambda a, b, a_scales, b_scales, sizes: ragged.by_masks(
            dequantized(a, a_scales), dequantized(b, b_scales).mT, sizes
        ),
        BASIC,
        differentiable=(),
    ),
    Op(
        "fp8_dot_general",
        SEVENS,
        *both(gm.fp8_dot_general, lax.dot_general, (((1,), (0,)), ((), ()))),
        (*SMOOTH, "second order under checkpoint"),
        unit=7,
    ),
]
