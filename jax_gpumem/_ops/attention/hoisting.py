"""Splits a user's function of positions into a kernel's arithmetic, and arrays that XLA prepares.

In `score + slopes[h] * (j - i)`, XLA looks up a slope for each head, and the kernel does the rest.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gpumem._core import calls
from jax_gpumem._core.graph import Program, Step, Value
from jax_gpumem._epilogue.expression import DTYPES
from jax_gpumem._epilogue.extraction import is_operation
from jax_gpumem._ops.attention.scalar_function import RETYPINGS, ScalarFunction
from jax_gpumem._ops.attention.scoring import KEY, QUERY

# A value can depend on the four positions, which go by their axes, and on these.
_SCORE, _ARRAY = "score", "array"
_Sources = dict[Value, frozenset[int | str]]


def hoist(
    name: str, function: Callable[..., Any], shape: Sequence[Any], takes_score: bool
) -> tuple[ScalarFunction, list[jax.Array]]:
    """A function of `[score,] i, j, *operands`, and those operands.

    `function` takes `[score,] batch, head, i, j`, for scores of `shape`. Errors call it `name`.
    """
    program = _trace(name, function, takes_score)
    score, positions = program.inputs[:-4], program.inputs[-4:]
    sources = _sources(program)
    arguments = [*score, positions[QUERY], positions[KEY]]
    leaves = _leaves(name, program, sources, arguments)
    operands = [_tabulate(program, x, sources[x], shape) for x in leaves]
    for leaf in leaves:
        leaf.constant = None  # From here on it is an argument.
    arguments += leaves

    def rest(*scalars: jax.Array) -> list[jax.Array]:
        return program.evaluate(program.outputs, dict(zip(arguments, scalars, strict=True)))

    return ScalarFunction(jax.make_jaxpr(rest)(*(x.aval for x in arguments))), operands


def _trace(name: str, function: Callable[..., Any], takes_score: bool) -> Program:
    if not callable(function):
        raise TypeError(f"{name} must be a function; got {type(function).__name__}")

    def checked(*scalars: jax.Array) -> jax.Array:
        result = function(*scalars)
        wanted = "real number" if takes_score else "bool"
        if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float):
            raise TypeError(f"{name} must return one {wanted}; got {type(result).__name__}")
        result = jnp.asarray(result)
        is_real = jnp.isdtype(result.dtype, ("real floating", "integral"))
        if result.shape or not (is_real if takes_score else result.dtype == bool):
            raise TypeError(f"{name} must return one {wanted}; got {jax.typeof(result)}")
        return result.astype(np.float32) if takes_score else result

    dtypes = [*[np.float32] * takes_score, *[np.int32] * 4]
    jaxpr = jax.make_jaxpr(checked)(*(jax.ShapeDtypeStruct((), x) for x in dtypes))
    if jaxpr.effects:
        raise ValueError(f"{name} must have no side effects, since it runs in no fixed order")
    return Program(jaxpr, is_inlined=lambda equation: calls.name_of(equation) in calls.PLAIN)


def _sources(program: Program) -> _Sources:
    kinds: list[int | str] = [_SCORE, *range(4)]
    inputs = zip(reversed(program.inputs), reversed(kinds), strict=False)
    sources = {value: frozenset([kind]) for value, kind in inputs}
    for value in program.values[len(program.inputs) :]:
        sources[value] = frozenset().union(*(sources[x] for x in value.arguments))
        if not value.step and (value.aval.shape or isinstance(value.constant, jax.Array)):
            sources[value] = frozenset([_ARRAY])
    return sources


def _leaves(name: str, program: Program, sources: _Sources, given: list[Value]) -> list[Value]:
    """The scalars that the kernel's part reads, and does not compute."""
    needed, leaves = set(program.outputs), []
    for value in reversed(program.values):
        if value not in needed or value in given or not (value.step or sources[value]):
            continue
        own = sources[value]
        # What is the same for a whole head is worth computing only once, unless it is a constant.
        varies = not own or QUERY in own or KEY in own
        if value.step and (_SCORE in own or value.aval.shape or (varies and _fits(value.step))):
            needed.update(value.arguments)
        elif value.aval.shape:
            raise ValueError(
                f"{name} combines the score with an array of shape {value.aval.shape}, but it may"
                " only pick single elements of arrays, by their positions"
            )
        else:
            leaves.append(value)
    return leaves[::-1]


def _fits(step: Step) -> bool:
    """Whether a kernel can take this step."""
    if calls.is_call(step.equation):
        return all(map(_fits, Program(calls.body_of(step.equation)).steps))
    types = [x.aval for x in (*step.arguments, *step.results)]
    is_known = is_operation(step.equation) or step.name in (*RETYPINGS, "stop_gradient")
    return is_known and all(not x.shape and x.dtype in DTYPES for x in types)


def _tabulate(
    program: Program, value: Value, sources: frozenset[int | str], shape: Sequence[Any]
) -> jax.Array:
    """The value at every position, with a size of 1 along the axes that it does not depend on."""
    axes = [axis for axis in range(4) if axis in sources]
    positions = [program.inputs[axis - 4] for axis in axes]

    def at(*numbers: jax.Array) -> jax.Array:
        return program.evaluate([value], dict(zip(positions, numbers, strict=True)))[0]

    everywhere: Callable[..., jax.Array] = at
    for axis in reversed(axes):
        everywhere = jax.vmap(everywhere, [0 if x == axis else None for x in axes])
    table = everywhere(*(lax.iota(np.int32, shape[axis]) for axis in axes))
    return jnp.expand_dims(table, [axis for axis in range(4) if axis not in axes])
