"""Products whose rows are in groups, each with its own weights."""

from jax_gpumem._ops.ragged import op, transforms  # noqa: F401 (they register the op)
