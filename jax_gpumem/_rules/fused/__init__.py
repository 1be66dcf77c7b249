"""The primitive behind fused_matmul and gated_matmul. Importing this registers its rules."""

from jax_gpumem._rules.fused import choice, derivatives, transforms  # noqa: F401
from jax_gpumem._rules.fused.primitive import Products, fuse

__all__ = ["Products", "fuse"]
