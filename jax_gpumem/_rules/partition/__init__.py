"""Runs an op on each device's shards. Importing this registers every primitive's factors."""

from jax_gpumem._rules.partition import fused, movement, products  # noqa: F401
from jax_gpumem._rules.partition.choice import partitioned

__all__ = ["partitioned"]
