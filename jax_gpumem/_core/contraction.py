"""A product of two arrays, described as einsum would: by a label on every axis."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, Self

from jax import lax

Labels = tuple[int, ...]
# An int, or a symbolic dimension under `jax.export`.
Size = Any
# Stands in for a symbolic size wherever only speed depends on it.
_NOMINAL_SIZE = 4096
# None would be resolved again, against a later `jax.default_matmul_precision`.
DEFAULT_PRECISION = (lax.Precision.DEFAULT, lax.Precision.DEFAULT)


class Side(enum.IntEnum):
    """One of a product's arrays."""

    LHS = 0
    RHS = 1
    OUT = 2


def nominal(size: Size) -> int:
    return size if isinstance(size, int) else _NOMINAL_SIZE


def permutation(source: Sequence[int], target: Sequence[int]) -> tuple[int, ...]:
    """The transposition that takes axes labelled `source` to the order `target`."""
    return tuple(source.index(label) for label in target)


@dataclasses.dataclass(frozen=True)
class Contraction:
    """Every label is on two or three of the arrays, and at most once on each.

    Unlike `dimension_numbers` this can put the result's axes in any order, so gradients and vmap
    are relabellings that need no transposition.
    """

    lhs: Labels
    rhs: Labels
    out: Labels

    @classmethod
    def from_dimension_numbers(
        cls, dimension_numbers: lax.DotDimensionNumbers, lhs_rank: int, rhs_rank: int
    ) -> Self:
        (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = dimension_numbers

        def label(shared: list[int], rank: int, first_free: int) -> Labels:
            return tuple(shared.index(i) if i in shared else first_free + i for i in range(rank))

        shared = len(lhs_batch) + len(lhs_contracted)
        lhs = label([*lhs_batch, *lhs_contracted], lhs_rank, shared)
        rhs = label([*rhs_batch, *rhs_contracted], rhs_rank, shared + lhs_rank)
        return cls(lhs, rhs, (*range(len(lhs_batch)), *(x for x in lhs + rhs if x >= shared)))

    @property
    def batch(self) -> Labels:
        return tuple(x for x in self.out if x in self.lhs and x in self.rhs)

    @property
    def contracted(self) -> Labels:
        return tuple(sorted(x for x in self.lhs if x not in self.out))

    @property
    def lhs_free(self) -> Labels:
        return tuple(x for x in self.lhs if x not in self.rhs)

    @property
    def rhs_free(self) -> Labels:
        return tuple(x for x in self.rhs if x not in self.lhs)

    @property
    def dimension_numbers(self) -> lax.DotDimensionNumbers:
        """For `lax.dot_general`, whose result has the axes `dot_general_out`."""
        return (
            (permutation(self.lhs, self.contracted), permutation(self.rhs, self.contracted)),
            (permutation(self.lhs, self.batch), permutation(self.rhs, self.batch)),
        )

    @property
    def dot_general_out(self) -> Labels:
        return self.batch + self.lhs_free + self.rhs_free

    def swapped(self) -> "Contraction":
        return Contraction(self.rhs, self.lhs, self.out)

    def sizes(self, lhs_shape: Sequence[Size], rhs_shape: Sequence[Size]) -> dict[int, Size]:
        return dict(zip(self.lhs + self.rhs, (*lhs_shape, *rhs_shape), strict=True))

    def __str__(self) -> str:
        order = list(dict.fromkeys(self.lhs + self.rhs))
        lhs, rhs, out = (
            "".join(chr(ord("a") + i) for i in permutation(order, labels))
            for labels in (self.lhs, self.rhs, self.out)
        )
        return f"{lhs},{rhs}->{out}"
