"""Each row's loss from its statistics, and the sum of those losses as a primitive of its own.

A sum's cotangent is one number, by which the gradients can be scaled afterwards. So its derivative
runs the backward pass at once, in the forward one's place.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_gpumem._core.define import define
from jax_gpumem._core.derivatives import is_zero, tangents_of, zero_tangent
from jax_gpumem._core.op import Op
from jax_gpumem._ops.loss.derivatives import moving_among
from jax_gpumem._ops.loss.head import Named
from jax_gpumem._ops.loss.primitive import backward_p, statistics_p
from jax_gpumem._ops.loss.vmap import batch_through

# Operands: those of `statistics_p`, and then each row's weight and whether it counts. It gives the
# sum, and then the argmax if the objective has one. Parameters: `head`, `objective` and `request`.
sum_p = Primitive("gpumem_loss_sum")
sum_p.multiple_results = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    """As `Cotangents`, it gives those of the sum of its losses."""

    z_loss: float
    smoothing: float
    vocabulary: Any
    has_argmax: bool

    @property
    def names(self) -> tuple[str, ...]:
        return "logsumexp", "picked", *["total"] * bool(self.smoothing)

    @property
    def reads(self) -> tuple[str, ...]:
        return ("logsumexp",) * bool(self.z_loss)

    @property
    def statistics(self) -> tuple[str, ...]:
        return *self.names, *["argmax"] * self.has_argmax

    def losses(self, statistics: Named, weights: jax.Array, counts: jax.Array) -> jax.Array:
        logsumexp, picked = statistics["logsumexp"], statistics["picked"]
        losses = logsumexp - picked
        if self.smoothing:
            uniform = logsumexp - statistics["total"] / self.vocabulary
            losses = (1 - self.smoothing) * losses + self.smoothing * uniform
        if self.z_loss:
            losses += self.z_loss * jnp.square(logsumexp)
        return jnp.where(counts, losses, 0) * weights

    def __call__(self, statistics: Named, *operands: jax.Array) -> Named:
        # The losses are linear in a statistic that is not read, so any value serves for it.
        zeros = jnp.zeros_like(operands[0])
        given = {name: statistics[name] if name in self.reads else zeros for name in self.names}
        losses, pull_back = jax.vjp(lambda x: self.losses(x, *operands), given)
        return pull_back(jnp.ones_like(losses))[0]


def row_losses(*operands: jax.Array, objective: Objective, **params: Any) -> list[jax.Array]:
    """It takes and gives what `sum_p` does, but leaves the rows apart."""
    *arrays, weights, counts = operands
    found = statistics_p(*arrays, wanted=objective.statistics, **params)
    return [objective.losses(found, weights, counts), *_argmax(found)]


def _argmax(found: Named) -> list[jax.Array]:
    return [found["argmax"]] if "argmax" in found else []


def _summed(*operands: jax.Array, **params: Any) -> list[jax.Array]:
    losses, *argmax = row_losses(*operands, **params)
    return [losses.sum(), *argmax]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, objective: Objective, **params: Any
) -> tuple[Any, Any]:
    moving = moving_among(params["head"], tangents)
    wanted = *moving, *objective.statistics
    found = backward_p(*primals, cotangents=objective, wanted=wanted, **params)

    def total(*by_row: jax.Array) -> jax.Array:
        return objective.losses(found, *by_row).sum()

    value = total(*primals[-2:])
    terms = [
        (found[x].astype(value.dtype) * y.astype(value.dtype)).sum() for x, y in moving.items()
    ]
    if not is_zero(tangents[-2]):
        terms.append(tangents_of(total, primals[-2:], tangents[-2:]))
    tangent = functools.reduce(jnp.add, terms) if terms else zero_tangent(value)
    return [value, *_argmax(found)], [tangent, *map(zero_tangent, _argmax(found))]


def _batch(
    axis_data: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
) -> tuple[list[jax.Array], list[int | None]]:
    """Gradients made in advance for each slice would be as many copies of the weights."""
    if all(axis is None for axis in axes):
        return (results := sum_p.bind(*operands, **params)), [None] * len(results)
    return batch_through(_summed, axis_data, operands, axes, **params)


class _Sum(Op):
    primitive = sum_p
    expansion = staticmethod(_summed)
    checked_like = "dot_general"


ad.primitive_jvps[sum_p] = _jvp
batching.fancy_primitive_batchers[sum_p] = _batch
define(_Sum())
