"""The primitive behind every ragged product. Importing this registers its rules."""

from jax_gpumem._rules.ragged import choice, transforms  # noqa: F401
from jax_gpumem._rules.ragged.primitive import ragged_dot

__all__ = ["ragged_dot"]
