"""Convolutions and their gradients."""

from jax_gpumem._ops.conv import op  # noqa: F401 (it registers the op)
