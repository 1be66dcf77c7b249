"""fp8 values and their scales are split alike, and only between blocks."""

import math
from collections.abc import Iterable

from jax_gpumem._rules.partition.factors import Label, Labels
from jax_gpumem._scaling import Block


def labels_of_scales(values: Labels, shape: tuple[int, ...]) -> Labels:
    """One scale for a whole axis serves each of its shards."""
    return [None if size == 1 else x for x, size in zip(values, shape, strict=True)]


def granules_of(labels: Labels, scales: Iterable[tuple[Labels, Block]]) -> dict[Label, int]:
    granules: dict[Label, int] = dict.fromkeys(labels, 1)
    for own, block in scales:
        for label, size in zip(own[-2:], block, strict=True):
            if label is not None:
                granules[label] = math.lcm(granules[label], size)
    return granules
