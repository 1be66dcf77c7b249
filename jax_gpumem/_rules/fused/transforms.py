"""Transposition, vmap and the removal of unused results, for the fused primitive."""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, partial_eval

from jax_gpumem._errors import Obstacle
from jax_gpumem._rules.dot import batched_parameters
from jax_gpumem._rules.fp8.scaled import with_mapped_axis_first
from jax_gpumem._rules.fused.primitive import (
    Arrays,
    Epilogue,
    Products,
    fuse,
    fused_p,
    routing_among,
    run_unfused,
)
from jax_gpumem._rules.ragged.transforms import in_a_loop


def _transpose(
    cotangents: Sequence[Any], *arguments: Any, epilogue: Epilogue, dtype: np.dtype, **params: Any
) -> list[Any]:
    """For `jax.linear_transpose`, of a product whose epilogue is linear."""
    unknown = {i: x.aval for i, x in enumerate(arguments) if ad.is_undefined_primal(x)}

    def linear(given: dict[int, jax.Array]) -> Arrays:
        known = (given.get(i, x) for i, x in enumerate(arguments))
        return run_unfused(epilogue, dtype, params, Obstacle("it is transposed"), *known)

    (found,) = jax.linear_transpose(linear, unknown)([*map(ad.instantiate_zeros, cotangents)])
    return [found.get(i) for i in range(len(arguments))]


def _partial_eval(trace: Any, *tracers: Any, **params: Any) -> Any:
    """Results that need no unknown value must stay known, or a linear function would not seem so.

    That happens where `accelerate` fuses a tangent's product with the value's.
    """
    own = dict(params)
    epilogue, dtype = own.pop("epilogue"), own.pop("dtype")
    is_unknown = [not x.is_known() for x in tracers]
    lhs, rhs, operands = epilogue.split(is_unknown)
    shared, flow = lhs or any(routing_among(is_unknown, own)), epilogue.extraction.flow
    unknown = {*compress(flow.inputs, [*(shared or x for x in rhs), *operands])}
    for value in flow.values:
        if unknown.intersection(value.arguments):
            unknown.add(value)
    if not unknown or unknown.issuperset(flow.outputs) or own["request"].plain_dtype is None:
        return trace.default_process_primitive(fused_p, tracers, params)
    with core.set_current_trace(trace):
        return run_unfused(epilogue, dtype, own, Obstacle("only a part of it is linear"), *tracers)


def _batch(
    axis_data: Any,
    arguments: Arrays,
    axes: Sequence[int | None],
    *,
    epilogue: Epilogue,
    dtype: np.dtype,
    **params: Any,
) -> tuple[Arrays, list[int | None]]:
    count = len(epilogue.jaxpr.out_avals)
    again = functools.partial(fused_p.bind, epilogue=epilogue, dtype=dtype, **params)
    if all(axis is None for axis in axes):
        return again(*arguments), [None] * count
    if "form" in params or ("scaling" in params and params["scaling"].grouped):
        return in_a_loop(again, arguments, axes), [0] * count
    vmap = functools.partial(
        jax.vmap,
        axis_name=axis_data.name,
        axis_size=axis_data.size,
        spmd_axis_name=axis_data.spmd_name,
    )
    lhs, rhs, operands = epilogue.split(arguments)
    lhs_axis, rhs_axes, operand_axes = epilogue.split(axes)
    mapped = vmap(epilogue, (0, operand_axes))
    if "scaling" in params:
        own = (lhs, *rhs, *routing_among(arguments, params))
        own_axes = (lhs_axis, *rhs_axes, *routing_among(axes, params))
        a, b, *scales = with_mapped_axis_first(axis_data.size, own, own_axes, params["scaling"])
        products = Products(a, [b], params, scales)
        return fuse(products, lambda *sums: mapped(sums, operands), dtype), [0] * count
    if len({*rhs_axes}) > 1 or {lhs_axis, *rhs_axes} == {None}:
        obstacle = Obstacle("vmap maps it, but not every product alike")
        unfused = functools.partial(run_unfused, epilogue, dtype, params, obstacle)
        return vmap(unfused, tuple(axes))(*arguments), [0] * count

    products = Products(lhs, rhs, batched_parameters(axis_data, (lhs_axis, rhs_axes[0]), **params))
    return fuse(products, lambda *sums: mapped(sums, operands), dtype), [0] * count


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Under `checkpoint`, the first pass then writes no slopes."""
    equation = rest[-1]  # JAX 0.12 passes another argument before it.
    old, inputs = equation.params["epilogue"], [any(used)] * len(equation.invars)
    if not any(used):
        return inputs, None
    # With fewer prepared values, the arguments would no longer match.
    if all(used) or old.extraction.prepared:
        return inputs, equation
    new = Epilogue(old.jaxpr.replace(outvars=[*compress(old.jaxpr.outvars, used)]), old.products)
    return inputs, equation.replace(
        outvars=[*compress(equation.outvars, used)], params=equation.params | {"epilogue": new}
    )


ad.primitive_transposes[fused_p] = _transpose
batching.fancy_primitive_batchers[fused_p] = _batch
partial_eval.custom_partial_eval_rules[fused_p] = _partial_eval
partial_eval.dce_rules[fused_p] = _drop_unused
