"""What is done to a projection's heads, and the formulas of its derivatives."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gpumem._epilogue.evaluate import evaluate
from jax_gpumem._epilogue.expression import OPERAND, Expression
from jax_gpumem._errors import Obstacle
from jax_gpumem._rewriting.head_formula import HeadFormula, Scalars, expression_of_pair, reshaped

_FLOAT32 = np.dtype(np.float32)


@dataclasses.dataclass(frozen=True)
class Rotation:
    """A formula, applied to some of a token's features.

    Its operands are the features, each section's tables, and a kept array if it reads one. Its
    results are the pieces, and then a kept array that it writes, or else any totals.
    """

    formula: HeadFormula
    pieces: tuple[range, ...]
    """The runs of a token's features that are results of their own."""
    sections: tuple[range, ...]
    """The pieces to which the formula applies. Each has tables of its own."""
    kept: Literal["written", "read"] | None = None
    """A norm's gradient needs the sections as they were. It reads their pair after the tables'."""

    @property
    def columns(self) -> int:
        return self.pieces[-1].stop

    @property
    def kept_columns(self) -> int:
        return self.sections[-1].stop

    @property
    def table_count(self) -> int:
        """Of all the sections together."""
        return len(self.sections) * self.formula.tables

    @property
    def totals(self) -> int:
        """The formula's results after the pair's are added up over all of a section's heads."""
        return len(self.formula.expression.results) - 2

    def by_section[T](self, operands: Sequence[T]) -> list[tuple[range, tuple[T, ...]]]:
        """Each with its tables. `operands` are those after the features."""
        tables = operands[: self.table_count]
        return list(zip(self.sections, itertools.batched(tables, self.formula.tables), strict=True))

    def cut(self, features: jax.Array) -> list[jax.Array]:
        """Into its pieces, each of which has a row for each token."""
        matrix = reshaped(features, -1, self.columns)
        return list(lax.split(matrix, [*map(len, self.pieces)], axis=1))

    def apply(self, features: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
        results, totals = dict(zip(self.pieces, self.cut(features), strict=True)), []
        for columns, tables in self.by_section(operands):
            kept = [operands[-1][:, columns.start : columns.stop]] if self.kept == "read" else []
            results[columns], own = self._of_section(results[columns], tables, *kept)
            totals += own
        if self.kept == "written":
            return [*results.values(), reshaped(features, -1, self.columns)[:, : self.kept_columns]]
        return [*results.values(), *([jnp.stack(totals)] if totals else [])]

    def derivative(self) -> Self:
        """By the features, with no sums. Raises an `Obstacle` if it depends on them."""

        def of_tangents(pair: Scalars, entries: Scalars) -> Scalars:
            *entries, first, second = entries
            return jax.jvp(lambda x: self._results(x, entries), [[first, second]], [pair])[1]

        found = self._with(expression=self._traced(of_tangents, self.formula.dtypes[:1] * 2))
        read = (x.numbers[0] for x in found.formula.expression.nodes if x.op == OPERAND)
        if max(read, default=0) >= 2 + self.formula.tables:
            raise Obstacle("the rotation is not linear")
        return found

    def transposed(self) -> Self:
        """For a linear formula with no sums."""

        def of_cotangents(pair: Scalars, entries: Scalars) -> Scalars:
            return jax.linear_transpose(lambda x: self._results(x, entries), pair)(pair)[0]

        return self._with(expression=self._traced(of_cotangents))

    def gradient(self, moving: Sequence[int]) -> Self:
        """From the results' cotangents, to those of the features and of the `moving` tables.

        Its sums are the formula's own again, and then their cotangents, from the last to the first.
        """
        tables, count = self.formula.tables, self.formula.sums

        def pulled_back(cotangents: Scalars, rest: Scalars) -> tuple[Scalars, Scalars]:
            entries, pair, sums = rest[:tables], rest[tables : tables + 2], rest[tables + 2 :]

            def both(pair: Scalars, own: dict[int, jax.Array], sums: Scalars) -> Any:
                others = [*(own.get(i, x) for i, x in enumerate(entries)), *sums]
                return self._results(pair, others), self._terms(pair, others)

            own = {i: entries[i] for i in moving}
            (_, terms), pull_back = jax.vjp(both, pair, own, sums[:count])
            d_pair, d_own, d_sums = pull_back(([*cotangents], [*sums[count:][::-1]]))
            return [*d_pair, *d_own.values()], [*terms, *d_sums[::-1]]

        more = [*self.formula.dtypes[:1] * 2, *[_FLOAT32] * (2 * count)]
        found = self._with(
            expression=self._traced(lambda *xs: pulled_back(*xs)[0], more),
            terms=self._traced(lambda *xs: pulled_back(*xs)[1], more),
        )
        return dataclasses.replace(found, kept="read")

    def _with(self, **changes: Any) -> Self:
        return dataclasses.replace(self, formula=dataclasses.replace(self.formula, **changes))

    def _traced(
        self, function: Callable[[Scalars, Scalars], Scalars], more: Sequence[np.dtype] = ()
    ) -> Expression:
        return expression_of_pair(function, [*self.formula.dtypes, *more])

    def _results(self, pair: Scalars, others: Scalars) -> list[jax.Array]:
        return _evaluated(self.formula.expression, pair, others)

    def _terms(self, pair: Scalars, others: Scalars) -> list[jax.Array]:
        assert self.formula.terms is not None
        return _evaluated(self.formula.terms, pair, others)

    def _of_section(
        self, heads: jax.Array, tables: Sequence[jax.Array], *kept: jax.Array
    ) -> tuple[jax.Array, list[jax.Array]]:
        period, pairs = tables[0].shape
        head, axis = ((pairs, 2), -1) if self.formula.is_interleaved else ((2, pairs), -2)

        def in_pairs(matrix: jax.Array) -> Sequence[jax.Array]:
            return jnp.unstack(reshaped(matrix, len(heads) // period, period, -1, *head), axis=axis)

        pair = in_pairs(heads)
        others = [jnp.broadcast_to(x[None, :, None], pair[0].shape) for x in tables]
        others += (x for matrix in kept for x in in_pairs(matrix))
        # A term does not read the later sums, but the other terms that come with it do.
        sums = [jnp.ones_like(pair[0], _FLOAT32)] * self.formula.sums
        for i in range(len(sums)):
            terms = self._terms(pair, [*others, *sums])[i]
            sums[i] = jnp.broadcast_to(terms.sum(-1, keepdims=True), terms.shape)
        first, second, *rest = self._results(pair, [*others, *sums])
        totals = [x.sum((0, 1, 2), _FLOAT32) for x in rest]
        return reshaped(jnp.stack([first, second], axis), *heads.shape), totals


def _evaluated(expression: Expression, pair: Scalars, others: Scalars) -> list[jax.Array]:
    wide = [x.astype(_FLOAT32) for x in pair]
    return evaluate(expression, wide, [*wide, *others])
