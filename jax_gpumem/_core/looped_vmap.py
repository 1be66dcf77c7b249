"""`vmap` for an op whose kernel has no axis to spare: one launch for each slice."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def in_a_loop[T](
    function: Callable[..., T], arguments: Sequence[jax.Array], axes: Sequence[int | None]
) -> T:
    """Each result has the mapped axis first."""
    mapped = {i: jnp.moveaxis(arguments[i], x, 0) for i, x in enumerate(axes) if x is not None}
    return lax.map(lambda own: function(*(own.get(i, x) for i, x in enumerate(arguments))), mapped)


def batch_in_a_loop(
    bind: Callable[..., Any],
    _axis_data: Any,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    **params: Any,
) -> tuple[Any, Any]:
    """With `bind` given, a rule for `batching.fancy_primitive_batchers`."""
    function = functools.partial(bind, **params)
    is_mapped = any(axis is not None for axis in axes)
    results = in_a_loop(function, operands, axes) if is_mapped else function(*operands)
    axis = 0 if is_mapped else None
    return results, [axis] * len(results) if isinstance(results, list | tuple) else axis
