"""What the op computes for one element: elementwise steps, with sums along the row between them."""

import dataclasses
import enum
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gpumem._core.shardings import varying_alike
from jax_gpumem._epilogue.evaluate import apply_node
from jax_gpumem._epilogue.expression import CONSTANT, OPERAND, Expression, Node


class Role(enum.Enum):
    """Along which axes an array varies. All axes of a matrix but its last count its rows."""

    MATRIX = enum.auto()
    PER_ROW = enum.auto()
    PER_COLUMN = enum.auto()
    SCALAR = enum.auto()

    def among[T](self, axes: Sequence[T]) -> tuple[T, ...]:
        """Those of a matrix's axes that an array in this role has."""
        rows = axes[:-1] if self in (Role.MATRIX, Role.PER_ROW) else ()
        return *rows, *(axes[-1:] if self in (Role.MATRIX, Role.PER_COLUMN) else ())


@dataclasses.dataclass(frozen=True, repr=False)
class Formula:
    """Operands and results are in the order of their roles, and both start with a matrix."""

    expression: Expression
    """It reads the operands, and then the row's sums in float32.

    It gives the terms of those sums, and then the results.
    """
    operands: tuple[Role, ...]
    results: tuple[Role, ...]
    """One that is `PER_COLUMN` is the sum, over all rows, of what the expression gives."""

    @property
    def terms(self) -> tuple[int, ...]:
        return self.expression.results[: -len(self.results)]

    @property
    def result_dtypes(self) -> list[np.dtype]:
        return [self.expression.nodes[x].dtype for x in self.expression.results[len(self.terms) :]]

    @functools.cached_property
    def levels(self) -> list[int]:
        """For each sum, the longest chain of other sums that it waits for."""

        @functools.cache
        def level(place: int) -> int:
            node = self.expression.nodes[place]
            if (term := self._term_of(node)) is not None:
                return level(term) + 1
            return max(map(level, node.arguments), default=0)

        return list(map(level, self.terms))

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        """In JAX's own ops, for a device's shards, which the caller's steps do not fit."""
        like = operands[0]
        axes = tuple(range(like.ndim))

        def spread(x: jax.Array, role: Role) -> jax.Array:
            return lax.expand_dims(x, [axis for axis in axes if axis not in role.among(axes)])

        @functools.cache
        def value(place: int) -> jax.Array:
            node = self.expression.nodes[place]
            if node.op == CONSTANT:
                return jnp.asarray(node.value)
            if (term := self._term_of(node)) is not None:
                total = lax.reduce_sum(result(term, Role.MATRIX), axes[-1:])
                return spread(total.astype(np.float32), Role.PER_ROW)
            if node.op == OPERAND:
                return spread(operands[node.numbers[0]], self.operands[node.numbers[0]])
            arguments = jnp.broadcast_arrays(*map(value, node.arguments))
            return apply_node(node, *varying_alike(*arguments))

        def result(place: int, role: Role) -> jax.Array:
            if role is Role.PER_ROW:
                return jnp.broadcast_to(value(place), (*like.shape[:-1], 1)).squeeze(-1)
            whole = jnp.broadcast_arrays(value(place), like)[0]
            return whole if role is Role.MATRIX else lax.reduce_sum(whole, axes[:-1])

        return list(map(result, self.expression.results[len(self.terms) :], self.results))

    def _term_of(self, node: Node) -> int | None:
        """If the node reads a row's sum, the node that is summed."""
        is_sum = node.op == OPERAND and node.numbers[0] >= len(self.operands)
        return self.terms[node.numbers[0] - len(self.operands)] if is_sum else None

    def __repr__(self) -> str:
        return f"Formula({self.expression.operations} operations, {len(self.terms)} sums)"
