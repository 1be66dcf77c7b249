"""Estimates the bytes that one device sends for a layout, if the collectives run in rings."""

import math
from typing import NamedTuple

from jax.core import ShapedArray

from jax_gpumem._core.contraction import nominal
from jax_gpumem._core.partition.factors import Labels
from jax_gpumem._core.partition.layout import Layout
from jax_gpumem._core.partition.moves import Spec


class Sharded(NamedTuple):
    """An operand as it is given, or a result as it is wanted."""

    labels: Labels
    spec: Spec
    nbytes: int
    follows_sum: bool = False


def nbytes_of(array: ShapedArray) -> int:
    return math.prod(map(nominal, array.shape)) * array.dtype.itemsize


def to_fetch(layout: Layout, operand: Sharded) -> float:
    needed = layout.spec(operand.labels, operand.follows_sum)
    return operand.nbytes * _share_lacking(layout, operand.spec, needed)


def to_deliver(layout: Layout, result: Sharded) -> float:
    """An all-reduce is a reduce-scatter into pieces, and then a gather of those."""
    made = layout.spec(result.labels)
    summed = layout.scattering(result.labels, result.spec).spec(result.labels, after_sum=True)
    piece = _share(layout, made) / layout.count(layout.axes_beside(result.labels))
    adding = (_share(layout, made) - piece) + (_share(layout, summed) - piece)
    return result.nbytes * (adding + _share_lacking(layout, summed, result.spec))


def _share(layout: Layout, spec: Spec) -> float:
    return 1 / math.prod(map(layout.count, spec))


def _share_lacking(layout: Layout, held: Spec, needed: Spec) -> float:
    """The share of the whole array that a device must fetch, on the one that lacks the most."""
    overlap = 1.0
    for pair in zip(held, needed, strict=True):
        coarse, fine = sorted(pair, key=len)
        overlap *= (fine[: len(coarse)] == coarse) / layout.count(fine)
    return _share(layout, needed) - overlap
