"""What the ops with an epilogue do to their arguments."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_gpumem._epilogue.expression import FLOATS
from jax_gpumem._fusion.primitive import Products, fuse, result_dtype


def check_callable(name: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be a function; got {type(function).__name__}")


def gate_and_up(w_gate: ArrayLike, w_up: ArrayLike) -> list[jax.Array]:
    """The two weights of a gate, promoted to one dtype."""
    if np.shape(w_gate) != np.shape(w_up):
        raise ValueError(
            f"w_gate and w_up must have one shape; got {np.shape(w_gate)} and {np.shape(w_up)}"
        )
    return [jnp.asarray(w, jnp.result_type(w_gate, w_up)) for w in (w_gate, w_up)]


def accumulator_dtype(*arrays_or_dtypes: Any) -> np.dtype:
    """float32, but double precision stays double, and complex stays complex."""
    kinds = map(jnp.result_type, arrays_or_dtypes)
    wide = (x for x in kinds if jnp.issubdtype(x, jnp.inexact) and x.itemsize >= 4)
    return functools.reduce(np.promote_types, wide, np.dtype(jnp.float32))


def fuse_tree(products: Products, function: Callable[..., Any], dtype: np.dtype) -> Any:
    structures = []

    def flat(*sums: jax.Array) -> list[jax.Array]:
        results, structure = jax.tree.flatten(function(*sums))
        structures.append(structure)
        return [_as_a_kernel_takes(jnp.asarray(x), dtype) for x in results]

    results = fuse(products, flat, dtype, strict=True)
    return jax.tree.unflatten(structures[0], results)


def _as_a_kernel_takes(result: jax.Array, dtype: np.dtype) -> jax.Array:
    """A kernel rounds its own float types as it stores them. Other floats are cast here."""
    return result if result.dtype in FLOATS else result.astype(result_dtype(result.dtype, dtype))
