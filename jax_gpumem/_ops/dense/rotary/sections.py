"""Recognises an array that is a run of a product's columns, as they are or rotated.

It goes by which elements meet, so the rotation may be written in any way and on any order of axes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gpumem._core.graph import Value
from jax_gpumem._epilogue.expression import Expression
from jax_gpumem._errors import Obstacle
from jax_gpumem._fusion.evaluate import evaluate
from jax_gpumem._ops.dense.rotary.rotation import Scalars, expression_of_pair, reshaped
from jax_gpumem._rewriting import boxes
from jax_gpumem._rewriting.boxes import Places, Reading


class Table(NamedTuple):
    """A view of one of the program's arrays, with axes for the tokens and then for the pairs."""

    value: Value
    sizes: tuple[int, ...]
    places: Places

    def gather(self, array: jax.Array) -> jax.Array:
        steps = enumerate(self.places.strides)
        index = sum(lax.broadcasted_iota(jnp.int32, self.sizes, i) * x for i, x in steps)
        entries = jnp.ravel(array).at[self.places.first + index].get(mode="promise_in_bounds")
        return reshaped(entries, -1, self.sizes[-1])


class Pairing(NamedTuple):
    """The fields of a `Rotation` on which its sections must agree."""

    expression: Expression
    dtypes: tuple[np.dtype, ...]
    head_size: int
    is_interleaved: bool


class Section(NamedTuple):
    value: Value
    columns: range
    order: tuple[int, ...]
    """The value's axes, in the order in which the product has them."""
    pairing: Pairing | None = None
    tables: Sequence[Table] = ()

    @property
    def edges(self) -> tuple[int, int]:
        return self.columns.start, self.columns.stop

    def view_of(self, columns: jax.Array) -> jax.Array:
        lying = reshaped(columns, *(self.value.aval.shape[axis] for axis in self.order))
        return lax.transpose(lying, np.argsort(self.order).tolist())


def section_of(value: Value, product: Value, width: int) -> Section:
    """Raises an `Obstacle` if it is none. `width` is the number of the product's columns."""
    readings, rows = boxes.read(value), product.aval.size // width
    read = {_plain(at, x) for x in readings for source, at in x.sources if source is product}
    if not read or value.aval.size % rows or value.aval.dtype != product.aval.dtype:
        raise Obstacle("it would not fit the product's rows")
    lowest = min(read)
    columns = range(lowest.first, lowest.first + value.aval.size // rows)
    section = Section(value, columns, _order(readings, lowest))
    own = [_places_in_product(section, x, rows, width) for x in readings]
    if columns.stop > width or read != {*own}:
        raise Obstacle("its elements come from other places than their own")
    if len(readings) == 1 and len(readings[0].expression.nodes) == 1:
        return section
    if len(readings) != 2 or readings[0].box.sizes != readings[1].box.sizes:
        raise Obstacle("it is not made of pairs")
    return _rotated(section, readings, own, product, width)


def _plain(places: Places, reading: Reading) -> Places:
    """An axis of size 1 could have any stride."""
    pairs = zip(places.strides, reading.box.sizes, strict=True)
    return places._replace(strides=tuple(stride * (size > 1) for stride, size in pairs))


def _order(readings: Sequence[Reading], in_product: Places) -> tuple[int, ...]:
    """A guess, which the caller checks. An axis that no box moves along stays before the next."""
    moves = readings[0].coordinates[:, 1:] != 0
    strides, later = list[int](), 0
    for along in (moves * in_product.strides)[::-1]:
        strides.insert(0, later := min(along[along > 0], default=later))
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def _places_in_product(section: Section, reading: Reading, rows: int, width: int) -> Places:
    """Where the box's elements will lie."""
    shape = [section.value.aval.shape[axis] for axis in section.order]
    lying = reading.coordinates[[*section.order]]
    at = reading.box.reshaped(lying, shape, (rows, len(section.columns)))
    at[1, 0] += section.columns.start
    return _plain(boxes.places(at, (rows, width)), reading)


def _rotated(
    section: Section, readings: Sequence[Reading], own: Sequence[Places], product: Value, width: int
) -> Section:
    (first, second), sizes = own, readings[0].box.sizes
    distance, strides = second.first - first.first, first.strides
    is_interleaved = distance == 1
    axes = sorted((i for i, x in enumerate(strides) if x), key=lambda i: -strides[i])
    if not axes or second.strides != strides:
        raise Obstacle("its pairs are not alike")
    *outer, pairs = axes
    if (strides[pairs], distance) not in ((2, 1), (1, sizes[pairs])):
        raise Obstacle("a pair is neither of neighbours, nor from the halves of a head")

    views = [[(x, _plain(at, each)) for x, at in each.sources] for each in readings]
    tables = [*dict.fromkeys(view for each in views for view in each if view[0] is not product)]
    varying = [axis for axis in outer if any(at.strides[axis] for _, at in tables)]
    if not tables or any(strides[axis] < width for axis in varying):
        raise Obstacle("it has no tables, or they differ between heads")
    tokens = [axis for axis in outer if strides[axis] >= width]
    kept = [*(tokens[tokens.index(varying[0]) :] if varying else ()), pairs]
    sources = [*((product, at) for at in own), *tables]

    def of_pair(pair: Scalars, entries: Scalars) -> Scalars:
        given = dict(zip(sources, [*pair, *entries], strict=True))
        halves = zip(readings, views, strict=True)
        return [evaluate(x.expression, pair, [given[y] for y in each])[0] for x, each in halves]

    dtypes = tuple(x.aval.dtype for x, _ in sources[1:])
    shape = tuple(sizes[axis] for axis in kept)
    return section._replace(
        pairing=Pairing(
            expression_of_pair(of_pair, dtypes), dtypes, 2 * sizes[pairs], is_interleaved
        ),
        tables=[
            Table(x, shape, at._replace(strides=tuple(at.strides[axis] for axis in kept)))
            for x, at in tables
        ],
    )
