"""Finds a product whose one operand is a softmax of another product, along the summed axis."""

from collections.abc import Iterator
from typing import NamedTuple

from jax_gpumem._core.graph import Step, Value
from jax_gpumem._epilogue.expression import FLOATS
from jax_gpumem._rewriting import terms, views
from jax_gpumem._rewriting.indices import Axis, Element, Index, digits_of, new_axis, variables_of
from jax_gpumem._rewriting.kinds import Storage
from jax_gpumem._rewriting.reading import Reader, is_plain, is_readable
from jax_gpumem._rewriting.softmax import Rows, Softmax, filled, parts, quotient, unrounded
from jax_gpumem._rewriting.terms import Term

# A softmax's exponential is at most this many steps before the product that it weighs.
_REACH = 16


class Product(NamedTuple):
    """A `dot_general`, with the terms that add up to one element of its result."""

    step: Step
    sides: tuple[Element, Element]
    summed: Axis


class Match(NamedTuple):
    reader: Reader
    softmax: Softmax
    shown: Term | None
    """The probabilities are set to zero wherever this is false."""
    is_changed: bool
    """Whether anything else is done to them."""
    products: list[Term]
    """The elements of products that the scores are made of, and that vary along the keys."""
    weighing: Product
    """The probabilities times the values."""
    weights: Element
    value: Element
    division: Step | None
    """The division by each row's sum, if that comes only after the second product."""
    result: Element


def match(step: Step, storage: Storage) -> Match | None:
    if step.name != "dot_general" or not all(map(is_plain, step.arguments)):
        return None
    for side, operand in enumerate(step.arguments):
        if _follows_an_exponential(operand) and (found := _match(step, side, storage)):
            return found
    return None


def product_at(element: Element, first: int = 0) -> Product:
    """The summed axes are in the order that the operand `first` has them."""
    step, index = element.value.step, element.at
    assert step is not None
    contracted, batch = step.params["dimension_numbers"]
    pairs = sorted(zip(*contracted, strict=True), key=lambda pair: pair[first])
    summed = [new_axis(step.arguments[0].aval.shape[axis]) for axis, _ in pairs]
    free = iter(index[len(batch[0]) :])

    def at(side: int) -> Index:
        known = dict(zip(batch[side], index, strict=False))
        known.update(zip((pair[side] for pair in pairs), summed, strict=True))
        axes = range(step.arguments[side].aval.ndim)
        return tuple(known[axis] if axis in known else next(free) for axis in axes)

    lhs, rhs = (Element(x, at(side)) for side, x in enumerate(step.arguments))
    return Product(step, (lhs, rhs), digits_of(summed))


def after_views(element: Element, storage: Storage) -> Element:
    """Follows an element for as long as its one user only moves or rounds it."""
    while user := storage.only_user(element.value):
        if user.name == terms.CONVERT and user.results[0].aval.dtype in FLOATS:
            element = element._replace(value=user.results[0])
        elif is_readable(user) and (moved := views.moved_by(user, element)):
            element = moved
        else:
            break
    return element


def after_arithmetic(element: Element, storage: Storage) -> Element | None:
    """The same element of its one user, if that is a product or a quotient of the same shape."""
    user = storage.only_user(element.value)
    if (
        user
        and user.name in ("div", "mul")
        and user.results[0].aval.shape == element.value.aval.shape
    ):
        return element._replace(value=user.results[0])
    return None


def _follows_an_exponential(value: Value) -> bool:
    values = {value}
    for _ in range(_REACH):
        steps = {x.step for x in values if x.step and x.aval.size == value.aval.size}
        if any(step.name == "exp" for step in steps):
            return True
        values = {x for step in steps if is_readable(step) for x in step.arguments}
    return False


def _match(step: Step, side: int, storage: Storage) -> Match | None:
    (out,) = step.results
    first = Element(out, tuple(map(new_axis, out.aval.shape)))
    weighing, result = product_at(first, side), after_views(first, storage)
    if not weighing.summed:
        return None
    rows, weights, value = Rows(Reader(), weighing.summed), *weighing.sides[:: -1 if side else 1]
    term = rows.reader.read(weights)
    found, division = _softmax_within(term, rows), None
    if not found and (divided := after_arithmetic(result, storage)):
        division, sides = divided.value.step, quotient(rows.reader.read(divided))
        is_ours = sides and unrounded(sides[0]) is terms.element(first)
        if is_ours and (late := rows.normalised(term, sides[1])):
            found, result = (late, None, False), after_views(divided, storage)
    if not found:
        return None
    products = [x for x in terms.in_order(found[0].scores) if _is_product_over(x, rows.row)]
    if not products:
        return None
    return Match(rows.reader, *found, products, weighing, weights, value, division, result)


def _softmax_within(term: Term, rows: Rows) -> tuple[Softmax, Term | None, bool] | None:
    if softmax := rows.softmax(term):
        return softmax, None, False
    masked = filled(unrounded(term))
    if masked and masked[2].number == 0 and (softmax := rows.softmax(masked[1])):
        return softmax, masked[0], False
    softmax = next(filter(None, map(rows.softmax, _factors(term))), None)
    return softmax and (softmax, None, True)


def _factors(term: Term) -> Iterator[Term]:
    """What dropout and its kin multiply or select."""
    for op in ("div", "mul", terms.SELECT, "stop_gradient"):
        for factor in parts(term, op):
            yield factor
            yield from _factors(factor)


def _is_product_over(term: Term, keys: Axis) -> bool:
    """Whether it is an element of a product in which just one operand varies along the keys."""
    if term.op != terms.ELEMENT or term.detail.value.name != "dot_general":
        return False
    if not all(map(is_plain, term.detail.value.arguments)):
        return False
    sides = product_at(term.detail).sides
    return sum(not variables_of(x.digits).isdisjoint(variables_of(keys)) for x in sides) == 1
