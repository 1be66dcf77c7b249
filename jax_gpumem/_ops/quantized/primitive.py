"""The product with quantised weights: what the primitive means, and its transformations."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_gpumem._core.contraction import DEFAULT_PRECISION, Contraction
from jax_gpumem._core.looped_vmap import in_a_loop
from jax_gpumem._core.request import Request
from jax_gpumem._core.shardings import varying_alike
from jax_gpumem._ops.dense.primitive import dot_p
from jax_gpumem._ops.quantized.expansion import expanded, widened
from jax_gpumem._ops.ragged.forms import Form
from jax_gpumem._ops.ragged.primitive import ragged_dot

# Operands: `x` [..., K] and `values` [K, N]; then `scales` and `zeros`, each [K / group, N], if the
# `form` has them. If it is ragged, `x` is a matrix, the others have a first axis that counts the
# groups of its rows, and their int32 sizes come last.
# Parameters: `form`, `preferred_element_type`, `request`.
quantized_p = Primitive("gpumem_quantized_dot")


class Operands[T](NamedTuple):
    x: T
    values: T
    scales: T | None = None
    zeros: T | None = None
    sizes: T | None = None

    @property
    def present(self) -> list[T]:
        return [x for x in self if x is not None]

    @property
    def form(self) -> "QuantizedForm":
        return QuantizedForm(*(x is not None for x in self[2:]))


class QuantizedForm(NamedTuple):
    has_scales: bool
    has_zeros: bool
    is_ragged: bool

    def named[T](self, operands: Sequence[T]) -> Operands[T]:
        x, values, *rest = operands
        return Operands(x, values, *(rest.pop(0) if has else None for has in self))


def quantized_dot(operands: Operands[jax.Array], **params: Any) -> jax.Array:
    return quantized_p.bind(*varying_alike(*operands.present), form=operands.form, **params)


def dequantized(operands: Operands[jax.Array]) -> jax.Array:
    """The weights, computed in float32 or wider, and rounded once to the dtype of `x`."""
    return expanded(operands.x.dtype, operands.values, operands.zeros, operands.scales)


def scales_its_sums(operands: Operands[Any]) -> bool:
    """Whether no weight is rounded, on XLA as in the kernel, because its scale comes afterwards."""
    has_one_scale = operands.scales is None or operands.scales.shape[-2] == 1
    return has_one_scale and operands.zeros is None and operands.sizes is None


def expanded_dot(
    *arrays: jax.Array, form: QuantizedForm, preferred_element_type: np.dtype, request: Request
) -> jax.Array:
    """What the primitive means. XLA can expand 8-bit weights within its own dense product."""
    operands = form.named(arrays)
    if form.is_ragged:
        return _times(operands, dequantized(operands), preferred_element_type, request)
    early_scales, late_scales = _split_scales(operands)
    weights = dequantized(operands._replace(scales=early_scales))
    wide = np.promote_types(weights.dtype, np.float32)
    sums = lax.dot_general(
        *(operands.x, weights, _contraction(operands.x.ndim).dimension_numbers),
        preferred_element_type=wide,
    )
    return _scaled(sums, late_scales).astype(preferred_element_type)


def _split_scales(operands: Operands[jax.Array]) -> tuple[jax.Array | None, jax.Array | None]:
    """The factors that go onto the weights and onto the sums, as in the kernel.

    Unscaled sums could overflow, except float16's. So the weights take a power of two, which rounds
    none of them, and which is bounded so that they stay normal.
    """
    if operands.scales is None or not scales_its_sums(operands):
        return operands.scales, None
    if operands.x.dtype == np.float16:
        return None, operands.scales
    scales = operands.scales.astype(np.promote_types(operands.x.dtype, np.float32))
    exponents = scales.astype(np.float32).view(np.uint32) & np.uint32(0x7F800000)
    powers = exponents.view(np.float32).clip(2.0**-100, 1).astype(scales.dtype)
    return powers, scales / powers


def _scaled(sums: jax.Array, scales: jax.Array | None) -> jax.Array:
    if scales is None:
        return sums
    return sums * lax.broadcast_to_rank(scales[0].astype(sums.dtype), sums.ndim)


def _contraction(rank: int) -> Contraction:
    return Contraction.from_dimension_numbers((((rank - 1,), (0,)), ((), ())), rank, 2)


def _times(
    operands: Operands[jax.Array], weights: jax.Array, dtype: np.dtype, request: Request
) -> jax.Array:
    """Multiplies `x` by weights that are not quantised, on our product of that kind."""
    params = {
        "precision": DEFAULT_PRECISION,
        "preferred_element_type": np.promote_types(dtype, weights.dtype),
        "request": dataclasses.replace(request, config=None),
    }
    if operands.sizes is None:
        labels = _contraction(operands.x.ndim)
        product = dot_p.bind(operands.x, weights, contraction=labels, out_sharding=None, **params)
    else:
        arrays = operands.x, weights, operands.sizes
        product = ragged_dot(*arrays, form=Form.ROWS, indexed=None, segments=None, **params)
    return product.astype(dtype)


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    """The weights' tangent is not quantised, and so takes an ordinary product."""
    form, dtype, request = params["form"], params["preferred_element_type"], params["request"]
    operands, dots = form.named(primals), []
    moving = {i: x for i, x in enumerate(tangents) if type(x) is not ad.Zero}
    if 0 in moving:
        dots.append(quantized_p.bind(moving.pop(0), *primals[1:], **params))
    if 2 in moving and scales_its_sums(operands):
        wide, unscaled = np.promote_types(primals[0].dtype, np.float32), Operands(*primals[:2])
        sums = quantized_dot(unscaled, preferred_element_type=wide, request=request)
        dots.append(_scaled(sums, moving.pop(2)).astype(dtype))
    if moving:

        def weights(moved: dict[int, jax.Array]) -> jax.Array:
            return dequantized(form.named([moved.get(i, x) for i, x in enumerate(primals)]))

        _, dot = jax.jvp(weights, ({i: primals[i] for i in moving},), (moving,))
        dots.append(_times(operands, dot, dtype, request))
    return quantized_p.bind(*primals, **params), functools.reduce(lax.add, dots)


def _transpose(cotangent: Any, *arrays: Any, form: QuantizedForm, **params: Any) -> list[Any]:
    """A batch for training has enough rows to repay expanding the weights."""
    if type(cotangent) is ad.Zero:
        return [None] * len(arrays)
    linear = {i: x.aval for i, x in enumerate(arrays) if ad.is_undefined_primal(x)}
    known = {i: x for i, x in enumerate(arrays) if i not in linear}
    # XLA could otherwise expand every layer's weights at once, or keep the forward pass's.
    cotangent, known = lax.optimization_barrier((cotangent, known))
    if linear.keys() != {0}:
        known = {i: widened(x) for i, x in known.items()}
    dtype, request = params["preferred_element_type"], params["request"]

    def product(given: dict[int, jax.Array]) -> jax.Array:
        operands = form.named([(known | given)[i] for i in range(len(arrays))])
        # Scaled weights may lie outside float16's range, and a gradient by the scales has to be as
        # precise as the sums that they multiply.
        needs_late_scales = form.has_scales and (operands.x.dtype == np.float16 or 2 in linear)
        if not (needs_late_scales and scales_its_sums(operands)):
            return _times(operands, dequantized(operands), dtype, request)
        weights = dequantized(operands._replace(scales=None))
        wide = np.promote_types(dtype, "float32")
        return _scaled(_times(operands, weights, wide, request), operands.scales).astype(dtype)

    (found,) = jax.linear_transpose(product, linear)(cotangent)
    return [*map(found.get, range(len(arrays)))]


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> Any:
    product = functools.partial(quantized_p.bind, **params)
    if params["form"].is_ragged or any(axis is not None for axis in axes[1:]):
        return in_a_loop(product, operands, axes), 0
    return product(batching.bdim_at_front(operands[0], axes[0], 1), *operands[1:]), 0


ad.primitive_jvps[quantized_p] = _jvp
ad.primitive_transposes[quantized_p] = _transpose
batching.primitive_batchers[quantized_p] = _batch
