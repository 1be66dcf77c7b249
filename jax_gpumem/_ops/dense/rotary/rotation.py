"""What a rotary embedding computes, and the rotations that are its derivative and its transpose."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gpumem._epilogue.expression import OPERAND, Expression
from jax_gpumem._errors import Obstacle
from jax_gpumem._fusion.evaluate import evaluate
from jax_gpumem._rewriting.scalars import expression_of

Scalars = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class Rotation:
    """Any function of pairs of a head's features, and of tables that all heads share.

    A table has a column for each pair of a head, and its rows repeat down the tokens.
    """

    expression: Expression
    """From a pair in float32, and an entry of each table, to the pair's two results."""
    dtypes: tuple[np.dtype, ...]
    """That of the features, and then each table's."""
    head_size: int
    is_interleaved: bool
    """Whether a pair is of neighbours. Otherwise it has a feature from each half of the head."""
    pieces: tuple[range, ...]
    """The runs of a token's features that are results of their own."""
    sections: tuple[range, ...]
    """The pieces that are rotated. Each has tables of its own."""

    @property
    def columns(self) -> int:
        return self.pieces[-1].stop

    @property
    def table_count(self) -> int:
        """For each section."""
        return len(self.dtypes) - 1

    def by_section[T](self, tables: Sequence[T]) -> list[tuple[range, tuple[T, ...]]]:
        return list(zip(self.sections, itertools.batched(tables, self.table_count), strict=True))

    def cut(self, features: jax.Array) -> list[jax.Array]:
        """Into its pieces, each of which has a row for each token."""
        matrix = reshaped(features, -1, self.columns)
        return list(lax.split(matrix, [*map(len, self.pieces)], axis=1))

    def apply(self, features: jax.Array, tables: Sequence[jax.Array]) -> list[jax.Array]:
        own = dict(self.by_section(tables))
        pieces = zip(self.pieces, self.cut(features), strict=True)
        return [self._rotated(x, own[columns]) if columns in own else x for columns, x in pieces]

    def derivative(self) -> Self:
        """By the features. Raises an `Obstacle` if it depends on them."""

        def of_tangents(pair: Scalars, entries: Scalars) -> Scalars:
            *entries, first, second = entries
            return jax.jvp(lambda x: self._of_pair(x, entries), [[first, second]], [pair])[1]

        found = self._with_function(of_tangents, self.dtypes[:1] * 2)
        read = (x.numbers[0] for x in found.expression.nodes if x.op == OPERAND)
        if max(read, default=0) >= 2 + self.table_count:
            raise Obstacle("the rotation is not linear")
        return found

    def transposed(self) -> Self:
        def of_cotangents(pair: Scalars, entries: Scalars) -> Scalars:
            return jax.linear_transpose(lambda x: self._of_pair(x, entries), pair)(pair)[0]

        return self._with_function(of_cotangents)

    def _with_function(
        self, function: Callable[[Scalars, Scalars], Scalars], more: Sequence[np.dtype] = ()
    ) -> Self:
        expression = expression_of_pair(function, [*self.dtypes, *more])
        return dataclasses.replace(self, expression=expression)

    def _of_pair(self, pair: Scalars, entries: Scalars) -> list[jax.Array]:
        wide = [x.astype(jnp.float32) for x in pair]
        return evaluate(self.expression, wide, [*wide, *entries])

    def _rotated(self, heads: jax.Array, tables: Sequence[jax.Array]) -> jax.Array:
        period, pairs = tables[0].shape
        head, axis = ((pairs, 2), -1) if self.is_interleaved else ((2, pairs), -2)
        pair = jnp.unstack(reshaped(heads, len(heads) // period, period, -1, *head), axis=axis)
        entries = [jnp.broadcast_to(x[:, None], pair[0].shape) for x in tables]
        return reshaped(jnp.stack(self._of_pair(pair, entries), axis), *heads.shape)


def reshaped(array: jax.Array, *shape: int) -> jax.Array:
    """Under a `vmap` along an Explicit axis, JAX lets one reshape only merge or split one axis."""
    return array.ravel().reshape(shape)


def expression_of_pair(
    function: Callable[[Scalars, Scalars], Scalars], dtypes: Sequence[np.dtype]
) -> Expression:
    """`function` takes a pair in the first of `dtypes`, and a number in each of the others."""

    def of_scalars(*scalars: jax.Array) -> Scalars:
        return function([x.astype(dtypes[0]) for x in scalars[:2]], scalars[2:])

    return expression_of(of_scalars, [np.float32, np.float32, *dtypes[1:]])
