"""Calls any function by way of its jaxpr."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

# Takes nothing, and returns a list of arrays.
Thunk = Callable[[], list[Any]]


def call_traced(
    run: Callable[[Thunk], list[Any]], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`run` traces a thunk, perhaps twice, and computes its arrays.

    The thunk closes over the arguments, so they and the results can be of any kind.
    """
    others: list[Any] = []  # With None in the place of each array, which must not leak.
    structures = []

    def arrays() -> list[jax.Array]:
        leaves, structure = jax.tree.flatten(function(*args, **kwargs))
        others[:] = [None if isinstance(x, jax.Array) else x for x in leaves]
        structures.append(structure)
        return [x for x in leaves if isinstance(x, jax.Array)]

    arrays.__name__ = arrays.__qualname__ = getattr(function, "__name__", "function")
    results = map(_as_array, run(arrays))
    merged = [next(results) if x is None else x for x in others]
    return jax.tree.unflatten(structures[-1], merged)


def _as_array(result: Any) -> Any:
    """A jaxpr holds its constants in types of its own, which lack an array's methods."""
    is_ready = isinstance(result, jax.Array) or result.dtype == jax.dtypes.float0
    return result if is_ready else jnp.asarray(result)
