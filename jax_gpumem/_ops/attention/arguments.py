"""Checks and converts the arguments that both kinds of attention take."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gpumem._core.arguments import array_like
from jax_gpumem._core.request import Request
from jax_gpumem._ops.attention.terms import Terms
from jax_gpumem._options import Implementation

# No query is further than this from a key.
_ENDLESS = 2**30


def request_for(op: str, implementation: Implementation | None) -> Request:
    """Attention alone can be asked to run on cuDNN."""
    if implementation not in (None, "cuda", "cudnn", "pallas", "xla"):
        raise ValueError(
            f'implementation must be "cuda", "cudnn", "xla" or None; got {implementation!r}'
        )
    if implementation == "cudnn":
        return dataclasses.replace(Request.of(op, "xla"), implementation="cudnn")
    return Request.of(op, implementation)


def with_rank_4(array: jax.Array) -> jax.Array:
    return jnp.expand_dims(array, range(4 - array.ndim)) if array.ndim < 4 else array


def by_batch(array: jax.Array) -> jax.Array:
    return jnp.expand_dims(array, (1, 2, 3))


def scalar(op: str, name: str, value: Any, dtype: Any) -> Any:
    """A Python number, which a kernel holds as a constant, or else an operand of `dtype`."""
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    kinds = (jnp.integer,) if dtype is np.int32 else (jnp.integer, jnp.floating)
    if array.size != 1 or not any(jnp.issubdtype(array.dtype, kind) for kind in kinds):
        wanted = "integer" if dtype is np.int32 else "real number"
        got = jax.typeof(value) if isinstance(value, jax.Array) else repr(value)
        raise TypeError(f"{op} needs one {wanted} for {name}; got {got}")
    return array.reshape(1, 1, 1, 1).astype(dtype) if isinstance(array, jax.Array) else array.item()


def add_scale(op: str, terms: Terms, scale: Any, head_size: int) -> float:
    """Returns the part of the scale that is known while tracing."""
    if scale is None:
        return 1 / math.sqrt(head_size or 1)
    if not isinstance(scale := scalar(op, "scale", scale, np.float32), jax.Array):
        return scale
    terms.change_score(lambda score, i, j, scale: score * scale, scale)
    return 1.0


def add_soft_cap(op: str, terms: Terms, cap: Any) -> None:
    if cap is None:
        return
    cap = scalar(op, "soft_cap", cap, np.float32)
    if not isinstance(cap, jax.Array) and not 0 < cap < math.inf:
        raise ValueError(f"{op} needs a positive, finite soft_cap, or None; got {cap}")
    terms.change_score(lambda x, i, j, cap, inverse: cap * jnp.tanh(x * inverse), cap, 1 / cap)


def add_sinks(op: str, terms: Terms, sinks: Any, batch: Any, heads: Any) -> int | None:
    """Returns the operand's number."""
    if sinks is None:
        return None
    sinks = array_like(op, "sinks", sinks)
    if not jnp.isdtype(sinks.dtype, ("real floating", "integral")):
        raise TypeError(f"{op} needs real numbers for sinks; got {sinks.dtype}")
    check_broadcasts(op, "sinks", sinks.shape, (batch, heads), "[batch, heads]")
    return terms.operand(with_rank_4(sinks[..., None, None].astype(np.float32)))


def window_sides(op: str, window: Any) -> list[Any]:
    """How far a query sees to its left, and to its right."""
    sides = window if isinstance(window, Sequence) or np.ndim(window) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"{op} needs one or two sizes for local_window_size; got {window!r}")
    return [scalar(op, "each side of local_window_size", _whole(x), np.int32) for x in sides]


def _whole(side: Any) -> Any:
    """JAX also takes a float, such as infinity for a side with no end."""
    xp = jnp if isinstance(side, jax.Array) else np
    if not jnp.issubdtype(xp.asarray(side).dtype, jnp.floating):
        return side
    return xp.floor(xp.clip(xp.asarray(side, np.float32), -_ENDLESS, _ENDLESS)).astype(np.int32)


def check_broadcasts(
    op: str, name: str, shape: Sequence[Any], target: Sequence[Any], axes: str
) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"{op} needs {name} to broadcast to {axes}, which is {tuple(target)}; got shape"
            f" {tuple(shape)}"
        )
