"""Finds the query, key and value as they lie, and which of their axes are batch, heads and tokens.

Any axis that the keys share with the queries could serve as batch or as heads, and any other as
tokens or as a group of heads. The answer is the same. The choices here are those of the author, as
far as they show, since the kernels skip blocks of tokens and never of heads.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from jax_gpumem._core.graph import Step
from jax_gpumem._epilogue.expression import FLOATS
from jax_gpumem._rewriting import terms, views
from jax_gpumem._rewriting.indices import Axis, Digit, Element, size_of, split_like, variables_of
from jax_gpumem._rewriting.reading import Reader, is_readable
from jax_gpumem._rewriting.terms import Term


class Source(NamedTuple):
    """An operand of a product, as `scale` times an array that is already there."""

    element: Element
    scale: float
    history: list[Element]
    """The forms that it takes on the way, from the operand back."""


class Roles(NamedTuple):
    batch: Axis
    key_heads: Axis
    group: Axis
    queries: Axis


def source_of(operand: Element, features: Axis, takes_scale: bool) -> Source:
    """Undoes transpositions, repeats, widenings and, if it may, a constant scale."""

    def ends_in_features(element: Element) -> bool:
        return element.digits[-1:] == features[-1:]

    history, found, scale = [operand], operand, 1.0
    while (step := (last := history[-1]).value.step) and is_readable(step):
        earlier: Element | None
        if _is_widening(step):
            earlier = last._replace(value=step.arguments[0])
        elif takes_scale and (scaled := _unscaled(last)):
            earlier, scale = scaled[0], scale * scaled[1]
        elif (earlier := views.viewed(last)) is None:
            break
        history.append(earlier)
        # The kernels need the features last, and a product can write them so at no cost.
        is_needed = step.name == "transpose" and ends_in_features(found) > ends_in_features(earlier)
        found = found if is_needed or views.keeps_order(step) else earlier
    return Source(found, scale, history)


def roles_of(
    rows: Axis, keys: Axis, scores: Term, query: Source, key: Source, value: Source
) -> Roles:
    """`rows` are all the digits of the scores but `keys`."""
    every = (digit for x in (query, key, value) for digit in x.element.digits)
    positions = [x.detail for x in scores.leaves if x.op == terms.POSITION]
    atoms = split_like(rows, [*every, *positions])

    def held_by(*elements: Element) -> Axis:
        digits = (x for element in elements for x in split_like(element.digits, atoms))
        return tuple(x for x in dict.fromkeys(digits) if x in atoms)

    shared = held_by(key.element, value.element)
    own = [x for x in dict.fromkeys((*held_by(query.element), *atoms)) if x not in shared]
    candidates = [x for x in own if x not in held_by(key.history[0])]
    grouping = _grouping(query, shared, atoms)
    queries = _compared_with(keys, scores, candidates) or _likeliest(
        [x for x in candidates if x not in grouping], size_of(keys)
    )
    group = tuple(x for x in own if x not in queries)
    stored = split_like(key.element.digits, atoms)
    before_keys = [*itertools.takewhile(lambda x: x.variable not in variables_of(keys), stored)]
    has_heads = len(shared) > 1 or not {*shared} <= {*before_keys} or {*group} & grouping
    count = len(shared) - bool(shared and has_heads)
    return Roles(shared[:count], shared[count:], group, queries)


def _is_widening(step: Step) -> bool:
    if step.name != terms.CONVERT:
        return False
    return step.arguments[0].aval.dtype in FLOATS and step.results[0].aval.dtype == np.float32


def _unscaled(element: Element) -> tuple[Element, float] | None:
    step, shape = element.value.step, element.value.aval.shape
    if step is None or step.name not in ("div", "mul"):
        return None
    for array, other in [step.arguments, step.arguments[::-1]][: 1 + (step.name == "mul")]:
        if array.aval.shape == shape and other.aval.size == 1:
            number = Reader().read(Element(other, ((),) * other.aval.ndim)).number
            if number is not None and 0 < float(number) < math.inf:
                factor = float(number) if step.name == "mul" else 1 / float(number)
                return element._replace(value=array), factor
    return None


def _grouping(query: Source, shared: Axis, atoms: Axis) -> set[Digit]:
    """What follows the last shared digit within an axis of its own, as in `[..., heads, size]`."""
    axes = (split_like(axis, atoms) for x in query.history for axis in x.at)
    found = (
        axis[1:] for axis in axes if shared and axis[:1] == shared[-1:] and {*axis} <= {*atoms}
    )
    return {*itertools.chain.from_iterable(found)}


def _compared_with(keys: Axis, scores: Term, candidates: list[Digit]) -> Axis:
    """The digits whose positions meet those of the keys in a condition."""
    conditions = (x for x in terms.in_order(scores) if x.dtype == bool)
    met = (x for x in conditions if variables_of(x.digits) & variables_of(keys))
    positions = {x.detail for term in met for x in term.leaves if x.op == terms.POSITION}
    return tuple(x for x in candidates if any(map(x.overlaps, positions)))


def _likeliest(candidates: list[Digit], keys: int) -> Axis:
    if size_of(candidates) == keys or not candidates:
        return tuple(candidates)
    return (max(candidates, key=lambda x: (x.size == keys, x.size)),)
