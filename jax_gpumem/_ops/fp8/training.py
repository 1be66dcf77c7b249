"""A product that rounds its operands to fp8. Its derivatives are products of the same kind."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_gpumem._core.define import define
from jax_gpumem._core.op import Op
from jax_gpumem._core.request import Request
from jax_gpumem._core.shardings import varying_alike
from jax_gpumem._gemm.op import as_dot_general
from jax_gpumem._ops.fp8.primitive import Scaling, scaled_p
from jax_gpumem._ops.fp8.quantize import quantize_p
from jax_gpumem._ops.fp8.scaling import BLOCK, FP8, Block

# Operands: `lhs` [..., M, K] and `rhs` [..., K, N], with the same batch axes. Parameters: `dtype`,
# `request`, and `rhs_columns`, which is how many columns of `rhs` share their scales.
fp8_dot_p = Primitive("gpumem_fp8_dot")


def fp8_dot(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    return fp8_dot_p.bind(*varying_alike(lhs, rhs), **params)


def _quantized_product(
    lhs: jax.Array, rhs: jax.Array, *, dtype: np.dtype, rhs_columns: int, request: Request
) -> jax.Array:
    def quantize(x: jax.Array, rows: int) -> tuple[Any, ...]:
        block = Block.within(x.shape, rows, BLOCK)
        untiled = dataclasses.replace(request, config=None)  # A config is for the product.
        return *quantize_p.bind(x, block=block, dtype=FP8[0], request=untiled), block

    values, scales, blocks = zip(quantize(lhs, 1), quantize(rhs.mT, rhs_columns), strict=True)
    scaling = Scaling(blocks, grouped=False)
    return scaled_p.bind(
        *values, *scales, scaling=scaling, preferred_element_type=dtype, request=request
    )


def _lhs_cotangent(g: jax.Array, lhs: Any, rhs: jax.Array, **params: Any) -> jax.Array:
    return fp8_dot(g, rhs.mT, **params | {"dtype": lhs.aval.dtype})


def _rhs_cotangent(g: jax.Array, lhs: jax.Array, rhs: Any, **params: Any) -> jax.Array:
    """Neither operand is a weight, and each may have outliers in single features."""
    return fp8_dot(lhs.mT, g, **params | {"dtype": rhs.aval.dtype, "rhs_columns": 1})


def _batch(operands: Sequence[jax.Array], axes: Sequence[Any], **params: Any) -> Any:
    (lhs, rhs), (lhs_axis, rhs_axis) = operands, axes
    if rhs_axis is None:
        # The mapped axis only adds rows, each of which has scales of its own.
        *batch, size, rows, depth = (lhs := jnp.moveaxis(lhs, lhs_axis, -3)).shape
        out = fp8_dot(lhs.reshape(*batch, size * rows, depth), rhs, **params)
        return out.reshape(*batch, size, rows, out.shape[-1]), len(batch)
    mapped = (
        batching.bdim_at_front(*x, rhs.shape[rhs_axis]) for x in zip(operands, axes, strict=True)
    )
    return fp8_dot(*mapped, **params), 0


class _Fp8Dot(Op):
    primitive = fp8_dot_p
    expansion = staticmethod(_quantized_product)
    as_jax_op = staticmethod(as_dot_general)
    checked_like = "dot_general"

    def abstract_eval(self, *operands: ShapedArray, **params: Any) -> Any:
        product = functools.partial(jnp.matmul, preferred_element_type=params["dtype"])
        return jax.make_jaxpr(product)(*operands).out_avals[0].update(weak_type=False)


ad.defbilinear(fp8_dot_p, _lhs_cotangent, _rhs_cotangent)
batching.primitive_batchers[fp8_dot_p] = _batch
define(_Fp8Dot())
