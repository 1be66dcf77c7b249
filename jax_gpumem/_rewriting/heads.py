"""Recognises an array that is a run of a product's columns: as they are, normalised or rotated.

It goes by which elements meet, so the formula may be written in any way and on any order of axes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gpumem._core.graph import Step, Value, in_order
from jax_gpumem._epilogue.evaluate import evaluate
from jax_gpumem._epilogue.expression import Expression
from jax_gpumem._errors import Obstacle
from jax_gpumem._rewriting import boxes, kinds
from jax_gpumem._rewriting.boxes import Places, Reading
from jax_gpumem._rewriting.head_formula import HeadFormula, Scalars, expression_of_pair, reshaped

# In the kernels, four lanes share a row and each takes four pairs at a time. A tile holds a head.
HEAD_SIZES = 32, 64, 128
# Each half of a head may have a sine, a cosine, a scale and an offset. LayerNorm has two sums.
_MOST_TABLES, _MOST_VECTORS, _MOST_SUMS = 4, 4, 2

_View = tuple[Value, Places]


class Table(NamedTuple):
    """A view of one of the program's arrays, with axes for the tokens and then for the pairs."""

    value: Value
    sizes: tuple[int, ...]
    places: Places

    def gather(self, array: jax.Array) -> jax.Array:
        first, (*outer, stride), pairs = *self.places, self.sizes[-1]
        if not outer and stride > 0:  # A slice's gradient needs no scatter.
            return jnp.ravel(array)[None, first : first + pairs * stride : stride]
        steps = enumerate(self.places.strides)
        index = sum(lax.broadcasted_iota(jnp.int32, self.sizes, i) * x for i, x in steps)
        entries = jnp.ravel(array).at[first + index].get(mode="promise_in_bounds")
        return reshaped(entries, -1, pairs)


class Section(NamedTuple):
    value: Value
    columns: range
    order: tuple[int, ...]
    """The value's axes, in the order in which the product has them."""
    formula: HeadFormula | None = None
    tables: Sequence[Table] = ()

    @property
    def edges(self) -> tuple[int, int]:
        return self.columns.start, self.columns.stop

    def view_of(self, columns: jax.Array) -> jax.Array:
        lying = reshaped(columns, *(self.value.aval.shape[axis] for axis in self.order))
        return lax.transpose(lying, np.argsort(self.order).tolist())


def steps_between(product: Value, value: Value) -> set[Step]:
    """Those that make the value from the product, of the kinds that XLA fuses."""

    def is_given(x: Value) -> bool:
        return x is product or not (x.step and kinds.is_fusible(x.step.equation))

    found, made = set[Step](), {product}
    for step in in_order([value.step] if value.step else [], is_given):
        if not made.isdisjoint(step.arguments):
            found.add(step)
            made.update(step.results)
    return found


def section_of(value: Value, product: Value, width: int) -> Section:
    """Raises an `Obstacle` if it is none. `width` is the number of the product's columns."""
    between, rows = steps_between(product, value), product.aval.size // width
    readings = _halves(value, product, between)
    read = {at for x in readings for source, at in _views(x) if source is product}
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
    return _of_pairs(section, readings, [(product, x) for x in own], between, width)


def shared_formula(sections: Sequence[Section]) -> HeadFormula:
    """Raises an `Obstacle` unless the kernels can apply one to all the sections that have any."""
    if len(found := {x.formula for x in sections if x.formula}) != 1:
        raise Obstacle("its sections are not all treated in one way")
    (formula,) = found
    is_small = formula.tables - formula.vectors <= _MOST_TABLES and formula.vectors <= _MOST_VECTORS
    if formula.head_size not in HEAD_SIZES or not is_small:
        raise Obstacle("the kernels lack that head size, or registers for the tables")
    return formula


def _halves(value: Value, product: Value, between: set[Step]) -> list[Reading]:
    """A norm alone pairs no features, so it is read as if it paired the halves of a head."""
    readings = boxes.read(value, between)
    if len(readings) == 1 and any(x.step in between for x, _ in readings[0].sources):
        sizes, views = readings[0].box.sizes, _views(readings[0])
        for at in (at for x, at in views if x is product and 1 in at.strides):
            if (size := sizes[axis := at.strides.index(1)]) in HEAD_SIZES:
                return boxes.read(value, between, cut=(axis, size // 2))
    return readings


def _views(reading: Reading) -> list[_View]:
    return [(x, _plain(at, reading)) for x, at in reading.sources]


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


def _of_pairs(
    section: Section,
    readings: Sequence[Reading],
    pair: Sequence[_View],
    between: set[Step],
    width: int,
) -> Section:
    ((product, first), (_, second)), box = pair, readings[0].box
    distance, strides = second.first - first.first, first.strides
    axes = sorted((i for i, x in enumerate(strides) if x), key=lambda i: -strides[i])
    if not axes or second.strides != strides:
        raise Obstacle("its pairs are not alike")
    *outer, pairs = axes
    if (strides[pairs], distance) not in ((2, 1), (1, box.sizes[pairs])):
        raise Obstacle("a pair is neither of neighbours, nor from the halves of a head")

    others = [*dict.fromkeys(x for each in readings for x in _views(each) if x[0] is not product)]
    sums = _Sums(pair[0], box, pairs, between)
    for view in (x for x in others if x[0].step in between):
        sums.add(view)
    tables = [view for view in others if view not in sums.terms]
    varying = [axis for axis in outer if any(at.strides[axis] for _, at in tables)]
    if not tables or any(strides[axis] < width for axis in varying):
        raise Obstacle("it has no tables, or they differ between heads")
    vectors = [x for x in tables if not any(x[1].strides[axis] for axis in varying)]
    tables = [*(x for x in tables if x not in vectors), *vectors]
    tokens = [axis for axis in outer if strides[axis] >= width]

    def table(view: _View) -> Table:
        kept = [pairs] if view in vectors else [*tokens[tokens.index(varying[0]) :], pairs]
        at = view[1]._replace(strides=tuple(view[1].strides[axis] for axis in kept))
        return Table(view[0], tuple(box.sizes[axis] for axis in kept), at)

    def by_view(features: Scalars, rest: Scalars) -> dict[_View, jax.Array]:
        given = zip([*pair, *tables, *sums.terms], [*features, *rest], strict=True)
        return {view: x.astype(view[0].aval.dtype) for view, x in given}

    def results(features: Scalars, rest: Scalars) -> Scalars:
        given = by_view(features, rest)
        return [
            evaluate(x.expression, features, [given[y] for y in _views(x)])[0] for x in readings
        ]

    def terms(features: Scalars, rest: Scalars) -> Scalars:
        given = by_view(features, rest)
        return [sums.of_pair(view, features, given) for view in sums.terms]

    dtypes = tuple(x.aval.dtype for x, _ in (pair[0], *tables))
    operands = [*dtypes, *[np.dtype(np.float32)] * len(sums.terms)]
    formula = HeadFormula(
        expression_of_pair(results, operands),
        dtypes,
        head_size=2 * box.sizes[pairs],
        is_interleaved=distance == 1,
        vectors=len(vectors),
        terms=expression_of_pair(terms, operands) if sums.terms else None,
    )
    return section._replace(formula=formula, tables=[*map(table, tables)])


class _Sums:
    """The sums over each head that a formula reads, each after those that its own terms read."""

    def __init__(self, first: _View, box: boxes.Box, pairs: int, between: set[Step]) -> None:
        """`first` has the first feature of each pair, and `pairs` is the box's axis of those."""
        (product, at), self._between, self._pairs = first, between, pairs
        self._box, self._head_size = box.cut(pairs, 1)[0], 2 * box.sizes[pairs]
        strides = (stride * (axis != pairs) for axis, stride in enumerate(at.strides))
        self._features = product, Places(at.first, (*strides, 1))
        self.terms: dict[_View, tuple[Expression, list[_View | None]]] = {}
        """For each sum, a term and what that reads. None stands for a feature."""

    def add(self, view: _View) -> None:
        total, at = view
        if view in self.terms:
            return
        if total.name != "reduce_sum" or total.step not in self._between or at.strides[self._pairs]:
            raise Obstacle("it reads something else of the product than a head and its sums")
        types = (x.aval for step in self._between for x in step.results)
        if any((x.size, x.dtype) == (total.aval.size, np.float16) for x in types):
            raise Obstacle("in float16, a pair's part of a sum's cotangent could underflow")
        reading = boxes.read_terms(total, at, self._box, self._between)
        if reading.box.sizes[-1] != self._head_size:
            raise Obstacle("a sum has more terms than a head has features, or fewer")
        sources: list[_View | None] = []
        for source, places in _views(reading):
            if (source, places) == self._features:
                sources.append(None)
            elif places.strides[-1]:
                raise Obstacle("a sum reads more than its own head")
            else:
                self.add(earlier := (source, places._replace(strides=places.strides[:-1])))
                sources.append(earlier)
        self.terms[view] = reading.expression, sources
        if len(self.terms) > _MOST_SUMS:
            raise Obstacle("a head has too many sums")

    def of_pair(self, view: _View, pair: Scalars, sums: dict[_View, jax.Array]) -> jax.Array:
        term, sources = self.terms[view]
        first, second = (evaluate(term, pair, [sums[y] if y else x for y in sources]) for x in pair)
        return first[0].astype(jnp.float32) + second[0].astype(jnp.float32)
