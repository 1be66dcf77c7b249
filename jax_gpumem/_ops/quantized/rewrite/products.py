"""Replaces a product whose weights are dequantised on the way to it."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_gpumem._core import gate
from jax_gpumem._core.graph import Step, Value
from jax_gpumem._core.op import OPS
from jax_gpumem._core.shardings import in_auto_axes_giving
from jax_gpumem._errors import Obstacle, UnsupportedError
from jax_gpumem._gemm.support import DTYPES
from jax_gpumem._ops.quantized.formats import ACTIVATIONS
from jax_gpumem._ops.quantized.planner import check_gains
from jax_gpumem._ops.quantized.primitive import (
    Operands,
    quantized_dot,
    quantized_p,
    scales_its_sums,
)
from jax_gpumem._ops.quantized.product import check_groups
from jax_gpumem._ops.quantized.rewrite.weights import Weights, is_widened, read_weights
from jax_gpumem._ops.ragged.forms import as_int32, form_of_rows
from jax_gpumem._rewriting import kinds
from jax_gpumem._rewriting.candidate import NUMERICS, Candidate, card_of, may_run_on_hopper
from jax_gpumem._rewriting.indices import new_axis, size_of
from jax_gpumem._rewriting.reading import is_plain

# Their results are in memory without any kernel, or are narrow copies at worst.
_STORED_BY = ("bitcast_convert_type", "dynamic_slice", "gather", "slice", "split", "unstack")


class _Match(NamedTuple):
    x: Value
    summed: tuple[int, ...]
    """The axes of `x` that make K."""
    weights: Weights
    side: int
    """The weights' place among the step's arguments."""


def find(step: Step, storage: kinds.Storage) -> list[Value] | None:
    return [] if _match(step, storage) else None


def replace(candidate: Candidate) -> list[Step] | None:
    """It declines quietly, since another of our products may still take the step."""
    match = _match(candidate.step, candidate.storage)
    if match is None or candidate.request.implementation == "pallas":
        return None
    try:
        steps = _replacement(candidate, match)
        if candidate.must_gain and (card := card_of(candidate.request)):
            gate.check_measured(OPS[quantized_p], card)
            gate.check_family(OPS[quantized_p], card)
    except (Obstacle, UnsupportedError):
        return None
    return [*map(candidate.program.unused_copy, match.weights.checked), *steps]


def _match(step: Step, storage: kinds.Storage) -> _Match | None:
    if not all(map(is_plain, step.arguments)):
        return None
    widened = [*map(is_widened, step.arguments[:2])]
    if sum(widened) != 1:
        return None
    side = widened.index(True)
    if step.name == "dot_general":
        (summed, (batch, _)), stack = step.params["dimension_numbers"], []
    elif side == 1 and (form := form_of_rows(step)):
        (summed, (batch, _)), stack = form.dimension_numbers.dot_dimension_numbers, [(0,)]
    else:
        return None
    operand, x = step.arguments[side], step.arguments[1 - side]
    if x.aval.dtype not in ACTIVATIONS and x.name == "convert_element_type":
        x = x.arguments[0] if x.aval.dtype in DTYPES else x
    if batch or x.aval.dtype not in ACTIVATIONS:
        return None
    # K follows the order in which the weights are stored, since they must not be transposed.
    pairs = sorted(zip(summed[side], summed[1 - side], strict=True))
    depth = [axis for axis, _ in pairs]
    columns = [axis for axis in range(len(stack), operand.aval.ndim) if axis not in depth]
    index = tuple(map(new_axis, operand.aval.shape))
    if (weights := read_weights(operand, index, [*stack, depth, columns])) is None:
        return None
    stored = weights.stored.value
    if not storage.is_written(stored) and stored.name not in _STORED_BY:
        return None
    return _Match(x, tuple(axis for _, axis in pairs), weights, side)


def _replacement(candidate: Candidate, match: _Match) -> list[Step]:
    step, (x, summed, weights, side) = candidate.step, match
    (result,), sizes = step.results, step.arguments[2:]
    numbers = "dimension_numbers", "ragged_dot_dimension_numbers"
    candidate.check_parameters(*numbers, "out_sharding", *NUMERICS)
    if isinstance(step.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
        raise Obstacle("it asks for an algorithm")
    *stack, k, n = map(size_of, weights.axes)
    if candidate.must_gain:
        if not (may_run_on_hopper(candidate.request) and weights.lies_in_order):
            raise Obstacle("the kernel would not run, or would need a copy")
        if weights.has_reciprocal:
            raise Obstacle("it divides by a scale, whose reciprocal might not fit in float32")
        check_gains(x.aval.size // k, math.prod(stack), math.prod(stack) * k * n)
    if result.aval.dtype not in DTYPES:
        raise Obstacle(f"the result is {result.aval.dtype}")
    sources, plain_dtype = weights.sources, step.arguments[side].aval.dtype

    def function(x: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        free = [axis for axis in range(x.ndim) if axis not in summed]
        rows = x.transpose(*free, *summed).reshape(*(x.shape[axis] for axis in free), k)
        routing = map(as_int32, arrays[len(sources) :])
        operands = Operands[Any](
            rows, *weights.operands(dict(zip(sources, arrays, strict=False))), *routing
        )
        check_groups(operands)
        is_wider = plain_dtype in DTYPES and plain_dtype != x.dtype
        if is_wider and not scales_its_sums(operands):
            raise Obstacle(f"the weights are {plain_dtype}, and the kernel would round them")
        product = quantized_dot(
            operands, preferred_element_type=result.aval.dtype, request=candidate.request
        )
        if side == 0:
            product = jnp.moveaxis(product, -1, 0)
        return [product.reshape(result.aval.shape)]

    sharded = in_auto_axes_giving(function, [result.aval])
    return candidate.steps_giving([result], sharded, [x, *sources, *sizes])
