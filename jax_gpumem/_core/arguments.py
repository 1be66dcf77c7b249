"""Converts an op's arguments, or raises an error that names the op, the argument and the rule."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def static_integer(op: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{op} needs a static integer for {name}; got {value!r}") from None


def check_static(op: str, **values: Any) -> None:
    """For those that become static arguments of a `jax.jit`, whose own error names none of them."""
    for name, value in values.items():
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"{op} needs a static, hashable value for {name}; got {value!r}"
            ) from None


def dtype_of(op: str, name: str, value: Any) -> np.dtype:
    error = TypeError(f"{op} needs a dtype for {name}; got {value!r}")
    if value is None:  # NumPy would take it for float64.
        raise error
    try:
        return np.dtype(value)
    except (TypeError, ValueError):
        raise error from None


def check_array(op: str, name: str, value: Any) -> None:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"{op} needs an array for {name}; got {type(value).__name__}")


def array_like(op: str, name: str, value: Any) -> jax.Array:
    """Whatever `jnp.asarray` takes, lists included."""
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{op} needs an array for {name}; got {type(value).__name__}") from error
