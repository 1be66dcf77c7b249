"""The primitive behind a convolution and its gradients. Importing this registers its rules."""

from jax_gpumem._rules.conv import choice, transforms  # noqa: F401
from jax_gpumem._rules.conv.primitive import convolve

__all__ = ["convolve"]
