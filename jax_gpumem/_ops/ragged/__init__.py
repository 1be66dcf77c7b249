"""Products whose rows are in groups, each with its own weights."""

from jax_gpumem._ops.ragged import op  # noqa: F401 (it registers the op)
from jax_gpumem._ops.ragged.routing import op as routing_op  # noqa: F401 (and so does this)
