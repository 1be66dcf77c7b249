"""How an array of indices pairs rows with those of a table.

    table    [*batch, *outer, size,   *inner]
    indices  [*batch,         *picks]
    rows     [*batch, *outer, *picks, *inner]

`take` goes from the table to the rows, and `segment_sum` and `scatter_reduce` go back. Each of
their gradients and `vmap`s is again of this form.
"""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_gpumem._core.arguments import check_array

ReduceOp = Literal["add", "min", "max", "and", "or", "xor"]
BITWISE = ("and", "or", "xor")


def widened(indices: jax.Array, size: int) -> jax.Array:
    """Converts indices to a dtype that also holds the size of the axis that they index."""
    too_narrow = isinstance(size, int) and size >= 2**31 and indices.dtype.itemsize < 8
    return indices.astype(np.int64) if too_narrow else indices


def clipped(indices: jax.Array, size: int) -> jax.Array:
    return jnp.clip(widened(indices, size), 0, jax.core.max_dim(size - 1, 0))


class RowSizes(NamedTuple):
    """The product of each group of axes."""

    batch: int
    outer: int
    size: int
    picks: int
    inner: int

    @property
    def rows(self) -> int:
        return self.batch * self.outer * self.picks


@dataclasses.dataclass(frozen=True)
class Indexing:
    axis: int
    """Where `size` is in the table."""
    from_end: bool
    """Whether negative indices count from the end, rather than being out of range."""
    batch_rank: int = 0
    # The caller's promises, which only XLA uses.
    indices_are_sorted: bool = False
    unique_indices: bool = False
    xla_widens: bool = True
    """Whether XLA too adds 16-bit floats in float32, for which it converts whole arrays."""
    take_clamps: bool = False
    """Whether `take` gives the nearest row for an index out of range, which a sum still drops.

    JAX's "promise_in_bounds" does so, in an op and in each of its derivatives.
    """

    def for_take(self, indices: jax.Array, size: int) -> jax.Array:
        return clipped(indices, size) if self.take_clamps else indices

    def sizes(self, table: tuple[int, ...], indices: tuple[int, ...]) -> RowSizes:
        return RowSizes(
            batch=math.prod(table[: self.batch_rank]),
            outer=math.prod(table[self.batch_rank : self.axis]),
            size=table[self.axis],
            picks=math.prod(indices[self.batch_rank :]),
            inner=math.prod(table[self.axis + 1 :]),
        )

    def rows_shape(self, table: tuple[int, ...], indices: tuple[int, ...]) -> tuple[int, ...]:
        return *table[: self.axis], *indices[self.batch_rank :], *table[self.axis + 1 :]

    def table_shape(
        self, rows: tuple[int, ...], indices: tuple[int, ...], size: int
    ) -> tuple[int, ...]:
        return *rows[: self.axis], size, *rows[self.axis + len(indices) - self.batch_rank :]


def at_least_32_bits(indices: jax.Array) -> jax.Array:
    """JAX 0.11 cannot index a long axis with narrower integers. Anything else passes unchanged."""
    is_integer = hasattr(indices, "dtype") and jnp.issubdtype(indices.dtype, jnp.integer)
    return indices.astype(np.int32) if is_integer and indices.dtype.itemsize < 4 else indices


def integers(op: str, name: str, indices: Any) -> jax.Array:
    check_array(op, name, indices)
    indices = jnp.asarray(indices)
    if indices.size == 0:  # An empty list comes as floats.
        return indices.astype(np.int32)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"{op} needs integers for {name}; got {indices.dtype}")
    return at_least_32_bits(indices)


def wrapped(indices: jax.Array, size: int) -> jax.Array:
    return widened(indices, size) % jax.core.max_dim(size, 1)
