"""The primitives behind take, segment_sum and scatter_reduce. `indexing.py` has their shapes."""

from jax_gpumem._ops.movement.indexed import derivatives, op, vmap  # noqa: F401 (they register)
from jax_gpumem._ops.movement.indexed.primitives import scatter, segment_sum, take

__all__ = ["scatter", "segment_sum", "take"]
