"""The primitive behind ragged_dot and ragged_dot_general."""

from jax_gpumem._rules.ragged import transforms  # noqa: F401 (it registers the rules)
from jax_gpumem._rules.ragged.primitive import ragged_dot

__all__ = ["ragged_dot"]
