"""Has `checkify`, `jax_debug_nans` and `jax_debug_infs` report for our ops what they do for JAX's.

Importing this registers the rules. The ops still give their own results.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive

from jax_gpumem._ragged import Form, Side
from jax_gpumem._rules import indexed, jax_private
from jax_gpumem._rules.conv.primitive import conv_p
from jax_gpumem._rules.dot import dot_p
from jax_gpumem._rules.fp8.quantize import quantize_p
from jax_gpumem._rules.fp8.scaled import scaled_p
from jax_gpumem._rules.fp8.training import fp8_dot_p
from jax_gpumem._rules.fused.primitive import fused_p, run_unfused
from jax_gpumem._rules.indexed import reference
from jax_gpumem._rules.permute import permute_p
from jax_gpumem._rules.ragged.fan_out import fan_out_p
from jax_gpumem._rules.ragged.primitive import BY_ROWS, ragged_p, with_rows_gathered
from jax_gpumem._scaling import quantized


def is_debugging_values() -> bool:
    return jax.config.jax_debug_nans or jax.config.jax_debug_infs


def _product_and_epilogue(*operands: Any, epilogue: Any, dtype: Any, **params: Any) -> Any:
    return run_unfused(epilogue, dtype, params, None, *operands)


def _ragged_indexing(
    *operands: Any, form: Form, indexed: Side | None, segments: Any, **_: Any
) -> Any:
    """JAX has no check for a ragged product itself, only for the gather or the sum beside it."""
    if indexed is None:
        return []
    indices = operands[-1]
    if indexed is not Side.OUT:
        return with_rows_gathered(operands[:2], indexed, indices)
    shape = len(indices), operands[1].shape[1 if form is Form.ROWS_BY_TRANSPOSE else 2]
    rows = lax.full_like(operands[0], 0, shape=shape)
    return reference.segment_sum(rows, indices, indexing=BY_ROWS, size=segments)


def _without_request(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, request, **params: function(*operands, **params)


# Only the result of each can be at fault, as with the primitive of JAX's that it stands for.
_NAMESAKES = {
    **dict.fromkeys((dot_p, fp8_dot_p, scaled_p), "dot_general"),
    **dict.fromkeys((fan_out_p, ragged_p), "ragged_dot_general"),
    conv_p: "conv_general_dilated",
    permute_p: "transpose",
}
# These hide steps that can be at fault, which the checks then run for themselves.
_STEPS: dict[Primitive, Callable[..., Any]] = {
    **dict.fromkeys((fan_out_p, ragged_p), _ragged_indexing),
    quantize_p: _without_request(quantized),
    fused_p: _product_and_epilogue,
    indexed.scatter.primitive: _without_request(reference.scatter),
    indexed.segment_sum.primitive: _without_request(reference.segment_sum),
    indexed.take.primitive: _without_request(reference.take),
}


@contextlib.contextmanager
def _errors_renamed(primitive: Primitive) -> Iterator[None]:
    try:
        yield
    except FloatingPointError as error:
        name = _NAMESAKES.get(primitive, primitive.name)
        raise FloatingPointError(str(error).replace(primitive.name, name)) from None


def _run_eagerly(
    primitive: Primitive, run: Callable[..., Any], *operands: Any, **params: Any
) -> Any:
    """JAX looks at the result of each eager op. It runs a `jit` eagerly to find one at fault."""
    if primitive in _STEPS and is_debugging_values():
        _STEPS[primitive](*operands, **params)
    with _errors_renamed(primitive):
        return run(*operands, **params)


for _primitive, _namesake in _NAMESAKES.items():
    jax_private.check_result_like(_primitive, _namesake)
for _primitive, _steps in _STEPS.items():
    jax_private.check_steps_of(_primitive, _steps)
for _primitive in _NAMESAKES | _STEPS:
    _primitive.def_impl(functools.partial(_run_eagerly, _primitive, _primitive.impl))
