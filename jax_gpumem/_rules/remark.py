"""An identity that has `explain` list an op which `accelerate` left to JAX."""

from jax_gpumem._rules import lowering
from jax_gpumem._rules.choice import Choice
from jax_gpumem._rules.identity import identity, identity_primitive

# Parameters: `request`, the `reason`, and the op's `signature`.
remark_p = identity_primitive("gpumem_remark", marks_derivatives=False)
lowering.register(remark_p, lambda site: Choice("xla", site.params["reason"], identity))
