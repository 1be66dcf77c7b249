"""What a rotary embedding or a norm does to an attention head, as formulas in scalars."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jax_gpumem._epilogue.expression import Expression
from jax_gpumem._rewriting.scalars import expression_of

Scalars = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class HeadFormula:
    """Any function of pairs of a head's features, of tables that heads share, and of a head's sums.

    A table has a column for each pair of a head, and its rows repeat down the tokens.
    """

    expression: Expression
    """From a pair in float32, an entry of each table and the sums, to the pair's two results."""
    dtypes: tuple[np.dtype, ...]
    """That of the features, and then each table's."""
    head_size: int
    is_interleaved: bool
    """Whether a pair is of neighbours. Otherwise it has a feature from each half of the head."""
    vectors: int = 0
    """How many of the tables, which are the last, have only one row."""
    terms: Expression | None = None
    """From the same operands, to what the pair adds to each sum. That reads only earlier sums."""

    @property
    def sums(self) -> int:
        return len(self.terms.results) if self.terms else 0

    @property
    def tables(self) -> int:
        return len(self.dtypes) - 1

    @property
    def has_bare_root(self) -> bool:
        """Whether it takes a root with no epsilon, whose slope is infinite for a head of zeros."""
        nodes = self.expression.nodes
        roots = (x for x in nodes if x.op in ("cbrt", "rsqrt", "sqrt"))
        return any(nodes[self.expression.unconverted(x.arguments[0])].op != "add" for x in roots)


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
