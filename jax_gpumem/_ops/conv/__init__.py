"""Convolutions and their gradients."""

from jax_gpumem._ops.conv import op, transforms  # noqa: F401 (they register the op)
