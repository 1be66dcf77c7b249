"""The primitives behind take, segment_sum and scatter_reduce. `indexing.py` has their shapes."""

from jax_gpumem._ops.movement.indexed import op  # noqa: F401 (it registers the ops)
from jax_gpumem._ops.movement.indexed.primitives import scatter, segment_sum, take

__all__ = ["scatter", "segment_sum", "take"]
