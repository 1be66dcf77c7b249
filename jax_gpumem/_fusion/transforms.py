"""Transposition, vmap and the removal of unused results, for the fused primitive."""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, partial_eval

from jax_gpumem._core.looped_vmap import batch_in_a_loop
from jax_gpumem._core.unused_results import drop_unused_results
from jax_gpumem._epilogue.reductions import Reduction, by_result
from jax_gpumem._errors import Obstacle
from jax_gpumem._fusion.primitive import Arrays, Epilogue, Products, fuse, fused_p, run_unfused
from jax_gpumem._fusion.product import ProductOp


def _transpose(cotangents: Sequence[Any], *arguments: Any, **params: Any) -> list[Any]:
    """For `jax.linear_transpose`, of a product whose epilogue is linear."""
    unknown = {i: x.aval for i, x in enumerate(arguments) if ad.is_undefined_primal(x)}

    def linear(given: dict[int, jax.Array]) -> Arrays:
        known = (given.get(i, x) for i, x in enumerate(arguments))
        return run_unfused(Obstacle("it is transposed"), *known, **params)

    (found,) = jax.linear_transpose(linear, unknown)([*map(ad.instantiate_zeros, cotangents)])
    return [found.get(i) for i in range(len(arguments))]


def _partial_eval(trace: Any, *tracers: Any, **params: Any) -> Any:
    """Results that need no unknown value must stay known, or a linear function would not seem so.

    That happens where `accelerate` fuses a tangent's product with the value's.
    """
    epilogue, product = params["epilogue"], params["product"]
    is_unknown = [not x.is_known() for x in tracers]
    lhs, rhs, operands = epilogue.split(is_unknown)
    shared = lhs or any(product.routing_among(is_unknown, params))
    program = epilogue.extraction.program
    unknown = {*compress(program.inputs, [*(shared or x for x in rhs), *operands])}
    for value in program.values:
        if unknown.intersection(value.arguments):
            unknown.add(value)
    is_partly_known = unknown and not unknown.issuperset(program.outputs)
    if not (is_partly_known and params["request"].is_from_accelerate):
        return trace.default_process_primitive(fused_p, tracers, params)
    with core.set_current_trace(trace):
        return run_unfused(Obstacle("only a part of it is linear"), *tracers, **params)


def _batch(
    axis_data: Any,
    arguments: Arrays,
    axes: Sequence[int | None],
    *,
    epilogue: Epilogue,
    dtype: np.dtype,
    product: ProductOp[Any],
    **params: Any,
) -> tuple[Arrays, list[int | None]]:
    count = epilogue.stored + len(epilogue.reductions)
    every: dict[str, Any] = params | {"epilogue": epilogue, "dtype": dtype, "product": product}
    if (batch := product.batcher(params)) is None or all(axis is None for axis in axes):
        return batch_in_a_loop(fused_p.bind, axis_data, arguments, axes, **every)
    vmap = functools.partial(
        jax.vmap,
        axis_name=axis_data.name,
        axis_size=axis_data.size,
        spmd_axis_name=axis_data.spmd_name,
    )
    matrices = 1 + epilogue.products
    own, own_axes = ([*x[:matrices], *product.routing_among(x, params)] for x in (arguments, axes))
    try:
        own, params = batch(axis_data, own, own_axes)
    except Obstacle as obstacle:
        unfused = functools.partial(run_unfused, obstacle, **every)
        return vmap(unfused, tuple(axes))(*arguments), [0] * count
    products = Products(product, own[0], own[1:matrices], params, own[matrices:])
    mapped, operands = vmap(epilogue, (0, epilogue.split(axes)[2])), epilogue.split(arguments)[2]
    reductions = [
        Reduction(x.kind, tuple(axis + 1 for axis in x.axes)) for x in epilogue.reductions
    ]
    return fuse(products, lambda *sums: mapped(sums, operands), dtype, reductions), [0] * count


def _without_unused(used: list[bool], equation: core.JaxprEqn) -> core.JaxprEqn:
    """Under `checkpoint`, the first pass then writes no slopes."""
    old = equation.params["epilogue"]
    # With fewer prepared values, the arguments would no longer match.
    if all(used) or old.extraction.prepared:
        return equation
    outputs = [x for xs in compress(by_result(old.jaxpr.outvars, old.reductions), used) for x in xs]
    reductions = tuple(compress(old.reductions, used[old.stored :]))
    new = Epilogue(old.jaxpr.replace(outvars=outputs), old.products, reductions, old.donated)
    return equation.replace(
        outvars=[*compress(equation.outvars, used)], params=equation.params | {"epilogue": new}
    )


ad.primitive_transposes[fused_p] = _transpose
batching.fancy_primitive_batchers[fused_p] = _batch
partial_eval.custom_partial_eval_rules[fused_p] = _partial_eval
drop_unused_results(_without_unused, fused_p)
