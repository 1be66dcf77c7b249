"""An identity that carries the sharding constraint before it to both ways of lowering an op.

XLA fixes the sharding of only the op that a constraint follows, which in `auto.lower` is a select.
Its own op could then be split further than in the plain program, and be gathered afterwards.
"""

from typing import Any

from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir

from jax_gpumem._core.identity import identity_primitive
from jax_gpumem._core.partition.selects import producer, select_behind

carry_constraint_p = identity_primitive("gpumem_carry_constraint", marks_derivatives=True)


def _lower(_: Any, value: Any) -> list[Any]:
    constraint = producer(value, "sdy.sharding_constraint")
    if not (select := constraint and select_behind(constraint.operands[0])):
        return [value]

    def constrained(array: Any) -> Any:
        return sdy.sharding_constraint(array, constraint.attributes["sharding"])

    is_ours, *ways = select.operands
    return [constrained(stablehlo.select(is_ours, *map(constrained, ways)))]


mlir.register_lowering(carry_constraint_p, _lower, cacheable=False)
