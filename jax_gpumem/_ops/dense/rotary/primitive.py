"""The primitive for a product, some of whose heads are then rotated.

Only `accelerate` binds it. Every transformation takes it apart into the product and XLA's steps.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import batching

from jax_gpumem._core.derivatives import differentiate_as
from jax_gpumem._core.request import Request
from jax_gpumem._epilogue.expression import Expression
from jax_gpumem._fusion.evaluate import evaluate
from jax_gpumem._ops.dense.primitive import dot_p

# lhs, rhs, *tables -> a matrix, with a row for each token. It has the parameters of `dot_p`, and a
# `rotation`. A table has a column for each pair of a head, and its rows repeat down the matrix.
rotary_p = core.Primitive("gpumem_rotary")
rotary_p.multiple_results = True


@dataclasses.dataclass(frozen=True)
class Rotation:
    """Any function of pairs of a head's features, and of tables that all heads share."""

    expression: Expression
    """From a pair's two sums in float32, and an entry of each table, to its two results."""
    head_size: int
    is_interleaved: bool
    """Whether a pair is of neighbours. Otherwise it has a feature from each half of the head."""
    columns: int
    """Those of the matrix."""
    sections: tuple[range, ...]
    """The columns that it applies to, in order. Each section has tables of its own."""

    def by_section[T](self, tables: Sequence[T]) -> list[tuple[range, tuple[T, ...]]]:
        own = itertools.batched(tables, len(tables) // len(self.sections))
        return list(zip(self.sections, own, strict=True))

    def apply(self, product: jax.Array, tables: Sequence[jax.Array]) -> jax.Array:
        matrix, pieces, done = product.reshape(-1, self.columns), [], 0
        for section, own in self.by_section(tables):
            pieces += [matrix[:, done : section.start]] * (done < section.start)
            pieces.append(self._rotated(matrix[:, section.start : section.stop], own))
            done = section.stop
        return lax.concatenate(pieces + [matrix[:, done:]] * (done < self.columns), 1)

    def _rotated(self, heads: jax.Array, tables: Sequence[jax.Array]) -> jax.Array:
        period, pairs = tables[0].shape
        head, axis = ((pairs, 2), -1) if self.is_interleaved else ((2, pairs), -2)
        sums = heads.astype(jnp.float32).reshape(len(heads) // period, period, -1, *head)
        pair = jnp.unstack(sums, axis=axis)
        entries = [jnp.broadcast_to(x[:, None], pair[0].shape) for x in tables]
        results = evaluate(self.expression, pair, [*pair, *entries])
        return jnp.stack(results, axis).reshape(heads.shape)


def in_steps(
    lhs: jax.Array,
    rhs: jax.Array,
    *tables: jax.Array,
    rotation: Rotation,
    request: Request,
    **params: Any,
) -> list[jax.Array]:
    request = dataclasses.replace(request, op="dot_general")
    return [rotation.apply(dot_p.bind(lhs, rhs, request=request, **params), tables)]


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> Any:
    steps: Callable[..., Any] = functools.partial(in_steps, **params)
    return jax.vmap(steps, tuple(axes))(*operands), [0]


differentiate_as(rotary_p, in_steps)
batching.primitive_batchers[rotary_p] = _batch
