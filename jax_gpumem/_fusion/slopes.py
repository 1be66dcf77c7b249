"""An epilogue's slopes: the derivative of each result by one input, element for element.

In JAX, a branch of a `where` that was not taken passes nothing back, not even the NaN of zero times
infinity. A slope of 0 would pass that on, so where every path is cut the slope is `NOT_TAKEN`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gpumem._core.graph import Program, Value
from jax_gpumem._epilogue import extraction
from jax_gpumem._epilogue.expression import Expression, Node

# bfloat16 holds it too, and a true slope that is mistaken for it was as good as zero.
NOT_TAKEN = np.finfo(np.float32).tiny


def slopes_of(function: Callable[[jax.Array], Sequence[jax.Array]], x: jax.Array) -> list[Any]:
    """Sends a tangent of ones through the linearised function, and notes where it arrives."""
    program = Program(jax.make_jaxpr(jax.linearize(function, x)[1])(x))
    (seed,) = program.inputs
    arrays: dict[Value, Any] = {seed: jnp.ones_like(x)}
    # For each tangent, a mask of the elements that it reaches, or None if it reaches all.
    taken: dict[Value, jax.Array | None] = {seed: None}

    def masked(value: Value, fill: Any = 0, dtype: Any = None) -> Any:
        if (mask := taken.get(value)) is None:
            return arrays[value]
        return jnp.where(mask, arrays[value].astype(dtype or value.aval.dtype), fill)

    def mask_of(value: Value) -> jax.Array:
        if (mask := taken.get(value)) is None:
            return lax.full_like(arrays[value], value in taken, bool)
        return mask

    for value in program.values[1:]:
        tangents = [x for x in value.arguments if x in taken]
        arguments = [arrays[x] for x in value.arguments]
        if not tangents:
            arrays[value] = value.compute(arguments)
            continue
        masks = [taken[x] for x in tangents]
        if value.name == "select_n":
            which, cases = arguments[0], value.arguments[1:]
            # The mask says where a case of zeros is chosen. Zeros could yet meet an infinity.
            chosen = [arrays[x if x in taken else tangents[0]] for x in cases]
            arrays[value] = chosen[0] if len(tangents) == 1 else lax.select_n(which, *chosen)
            is_whole = len(tangents) == len(cases) and all(x is None for x in masks)
            taken[value] = None if is_whole else lax.select_n(which, *map(mask_of, cases))
            continue
        if len(tangents) > 1:
            arguments = list(map(masked, value.arguments))
        arrays[value] = value.compute(arguments)
        if any(x is None for x in masks):
            taken[value] = None
        elif value.step and extraction.is_operation(value.step.equation):
            mask = functools.reduce(jnp.logical_or, map(mask_of, tangents))
            is_smaller = mask.shape != value.aval.shape
            taken[value] = mask & lax.full_like(arrays[value], True, bool) if is_smaller else mask
        else:  # A broadcast or the like, which moves the mask as it does the tangent.
            taken[value] = value.compute(masks)
    return [masked(x, NOT_TAKEN, np.float32) for x in program.outputs]


def times_tangent(slope: jax.Array, tangent: jax.Array, expression: Expression, node: int) -> Any:
    """`slope` is what a kernel wrote for that `node`."""
    marker = Node.constant(np.asarray(NOT_TAKEN))
    if all(expression.nodes[x] != marker for x in expression.nodes[node].arguments):
        return slope * tangent
    return jnp.where(slope == NOT_TAKEN.astype(slope.dtype), 0, slope * tangent)
