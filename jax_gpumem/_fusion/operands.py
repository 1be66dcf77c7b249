"""Reshapes an epilogue's operand, given the axis of the result along which each of its own lies."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_gpumem._epilogue.extraction import Axes


def without_unit_axes(array: jax.Array, axes: Axes) -> jax.Array:
    return lax.squeeze(array, [i for i, axis in enumerate(axes) if axis is None])


def spread(array: jax.Array, axes: Axes, shape: Sequence[int], sharding: Any = None) -> jax.Array:
    """Broadcasts the operand to the result's `shape`."""
    along = [axis for axis in axes if axis is not None]
    array = lax.transpose(without_unit_axes(array, axes), tuple(np.argsort(along)))
    return lax.broadcast_in_dim(array, shape, sorted(along), out_sharding=sharding)
