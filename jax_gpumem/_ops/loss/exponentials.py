"""The gradients in three products, with no pass over the logits between them.

bfloat16 has float32's range, so a row's exponentials can be stored before their sum is known, if
they are relative to something near the row's largest logit. The label's logit nearly always is.
Dividing by the sum is then a factor for each row, which commutes with the other two products.

The label's own column is left out of the products, and added in float32. It dominates the gradients
while a model is unsure, and nearly cancels once it is sure, so rounding it would show either way.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_gpumem._ops.dense.api import matmul
from jax_gpumem._ops.loss.chunks import Chunks, Sums, flattened, in_chunks, results_of
from jax_gpumem._ops.loss.head import Named
from jax_gpumem._ops.loss.kernels import fused, reduced_logits
from jax_gpumem._ops.loss.work import Work, finite_or_zero, largest_size
from jax_gpumem._ops.movement.api import take, transpose
from jax_gpumem._ops.movement.cuda import sorted_reduce
from jax_gpumem._ops.movement.cuda.arithmetic import Arithmetic
from jax_gpumem._ops.movement.indexing import Indexing

# Exponentials are stored times 2^-_SHIFT, and a row's must add up to something within _SUMS. That
# allows for losses up to 69, and leaves 2^56 of the range on either side to `x` and `w`.
_SHIFT = 30
_SUMS = 2.0**-40, 2.0**70
# An ignored label may name a masked column, whose logit says nothing of the others.
_MASKED = -1e3
# Picking out a column of `w` takes longer than transposing this many, if they fill whole tiles.
_COLUMNS_PER_LABEL, _TILE_COLUMNS = 4, 128


class _Label(NamedTuple):
    """For each row, the label's column, or else the first of this device's."""

    column: jax.Array
    """Of `w`, as [rows, K]."""
    logit: jax.Array


class _Powers(NamedTuple):
    """`exp(logits - reference) * 2^-_SHIFT`, in every column but the label's."""

    reference: jax.Array
    matrix: jax.Array
    """Under a soft cap, times its slope."""
    sums: jax.Array


def backward(work: Work, chunks: Chunks) -> list[jax.Array]:
    flat = flattened(work)
    label, flat = _label_of(flat), flat.aligned()
    # The cotangent of a row's total reaches every column alike, and so needs no product.
    is_smoothed = work.cotangents is not None and "total" in work.cotangents.names
    summed_w = work.w.sum(work.head.vocabulary_axis, work.dtype) if is_smoothed else None
    sums, by_row = in_chunks(functools.partial(_step, summed_w), flat, chunks, label, clears=False)

    def with_labels(name: str, rows: jax.Array) -> jax.Array:
        """The sorted kernel adds in a fixed order, and drops the rows that have no label."""
        addition, terms = Arithmetic.of("add", work.dtype), (by_row["d_label"] * rows.T).T
        total = sorted_reduce.reduce(sums[name], flat.labels, terms, Indexing(0, False), addition)
        return total + (by_row["d_every"] * rows.T).sum(-1) if is_smoothed else total

    factors = {"w": flat.x.astype(work.dtype), "bias": jnp.ones_like(flat.labels, work.dtype)}
    sums = {name: with_labels(name, factors[name]) for name in sums}
    # XLA would fuse its own transposition into an optimiser's update, which then takes five times
    # as long.
    transposed = functools.partial(transpose, implementation="cuda")
    return results_of(flat, sums, by_row, work.labels.shape, transposed)


def _label_of(work: Work) -> _Label:
    places = jnp.maximum(work.labels, 0)
    column = _columns_at(work, places)
    product = (work.x.astype(work.dtype) * column.astype(work.dtype)).sum(1)
    bias = None if work.bias is None else work.bias.take(places, mode="clip")
    return _Label(column, work.head.logits(product, bias))


def _columns_at(work: Work, places: jax.Array) -> jax.Array:
    """Those of `w`, as [rows, K]."""
    if work.head.vocabulary_first:
        by_class = work.w
    elif work.columns <= _COLUMNS_PER_LABEL * len(places) and work.columns % _TILE_COLUMNS == 0:
        by_class = transpose(work.w, implementation="cuda")
    else:
        # XLA's gather would stride through all of `w` for each label. Ours goes by rows.
        return take(work.w, places, 1, mode="clip", implementation="cuda").T
    return take(by_class, places, 0, mode="clip", implementation="xla")


def _step(
    summed_w: jax.Array | None, work: Work, sums: Sums | None, label: _Label
) -> tuple[Named, Named]:
    has_label = work.labels >= 0
    picked = work.largest_of_parts(jnp.where(has_label, label.logit, -jnp.inf))

    def power_of_label(reference: jax.Array) -> jax.Array:
        return jnp.exp(picked - reference) * 2.0**-_SHIFT

    names = [x for x in work.statistics if x in ("total", "argmax")]
    reference = finite_or_zero(work.largest_of_parts(label.logit))
    powers, parts = _powers(work, jnp.where(reference < _MASKED, 0, reference), names)
    total = powers.sums + power_of_label(powers.reference)

    is_out_of_range = ((total < _SUMS[0]) | (total > _SUMS[1])).any()
    powers = _again_if(is_out_of_range, work, picked, powers)
    own = power_of_label(powers.reference)
    total = powers.sums + own
    found = work.merged(parts | {"picked": jnp.where(has_label, label.logit, 0)})
    found["logsumexp"] = powers.reference + jnp.log(total * 2.0**_SHIFT)

    cotangents = {name: x * work.head.scale for name, x in work.weigh(found).items()}
    d_sum, d_picked = (cotangents.get(x, jnp.zeros_like(own)) for x in ("logsumexp", "picked"))
    # For a cross-entropy the first term is 0, and the second is 1 - p without any cancellation.
    d_label = (d_sum + d_picked) * (own / total) + d_picked * (powers.sums / total)
    d_label = jnp.where(has_label, _through_cap(work, d_label, label.logit), 0)
    by_row = {name: found[name] for name in work.wanted if name in found} | {"d_label": d_label}
    if summed_w is not None:
        by_row["d_every"] = cotangents["total"]

    if "x" in work.wanted:
        stored = work.w if work.head.vocabulary_first else work.w.T
        d_x = matmul(
            powers.matrix, stored, preferred_element_type=work.dtype, implementation="cuda"
        )
        d_x = d_x / total[:, None] * d_sum[:, None] + d_label[:, None] * label.column
        if summed_w is not None:
            d_x += cotangents["total"][:, None] * summed_w
        by_row["x"] = d_x.astype(work.x.dtype)
    return _weights_gradients(work, sums, powers.matrix, d_sum, total), by_row


def _others(work: Work, product: jax.Array) -> jax.Array:
    """The logits, with -inf for the label's."""
    return jnp.where(work.is_label(), -jnp.inf, work.logits(product))


def _powers(work: Work, reference: jax.Array, names: list[str]) -> tuple[_Powers, Named]:
    """It also gives this device's part of the statistics with those `names`."""

    def epilogue(product: jax.Array) -> tuple[jax.Array, jax.Array, Named]:
        exponents = (_others(work, product) - reference[:, None]) * math.log2(math.e)
        powers = jnp.exp2(exponents + -_SHIFT)
        matrix = _through_cap(work, powers, work.unmasked_logits(product))
        return matrix.astype(work.x.dtype), powers.sum(-1), work.reduce(work.logits(product), names)

    matrix, sums, parts = reduced_logits(work, epilogue)
    return _Powers(reference, matrix.astype(work.x.dtype), work.sum_of_parts(sums)), parts


def _again_if(condition: jax.Array, work: Work, picked: jax.Array, powers: _Powers) -> _Powers:
    """Relative to each row's largest logit, which takes two more products.

    It is a loop that runs at most once, because XLA would copy the matrix through a `cond`.
    """

    def again(state: tuple[jax.Array, _Powers]) -> tuple[jax.Array, _Powers]:
        # The barrier keeps XLA from hoisting the work out of the loop.
        is_due, labels = lax.optimization_barrier((state[0], work.labels))
        own = dataclasses.replace(work, labels=labels)
        largest = reduced_logits(own, lambda product: _others(own, product).max(-1))
        reference = finite_or_zero(jnp.maximum(own.largest_of_parts(largest), picked))
        return ~is_due, _powers(own, reference, [])[0]

    return lax.while_loop(lambda state: state[0], again, (condition, powers))[1]


def _through_cap(work: Work, cotangent: jax.Array, logits: jax.Array) -> jax.Array:
    cap = work.head.soft_cap
    return cotangent if cap is None else cotangent * (1 - jnp.square(logits * (1 / cap)))


def _weights_gradients(
    work: Work, sums: Sums | None, matrix: jax.Array, d_sum: jax.Array, total: jax.Array
) -> Named:
    """Those of `w` and the bias, with this chunk's part added, but without the labels' terms."""
    # The cotangents' size is applied last, so that it takes none of the range.
    unit, found = largest_size(d_sum), {}
    # Without the clip, XLA would divide by `unit * total`, which can overflow.
    factors = (jnp.clip(d_sum / unit, -1, 1) / total)[:, None]

    def adding(name: str) -> Callable[..., Any]:
        return lambda part, *_: sums.plus(name, part * unit) if sums else part * unit

    if "w" in work.wanted:
        scaled, donated = (
            (work.x * factors).astype(work.x.dtype),
            [sums.arrays["w"]] if sums else [],
        )
        found["w"] = fused(
            work, matrix.T, scaled, adding("w"), *donated, donate=0 if sums else None
        )
    if "bias" in work.wanted:
        found["bias"] = adding("bias")((matrix * factors).sum(0))
    return found
