"""The primitives behind the fp8 ops. Importing this registers their rules."""

from jax_gpumem._rules.fp8 import choice  # noqa: F401
