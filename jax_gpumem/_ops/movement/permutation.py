"""Reduces a permutation of axes to its simplest form."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Axis(NamedTuple):
    size: int
    stride: int
    """The stride in the source array."""


def simplify(shape: Sequence[int], axes: Sequence[int], itemsize: int) -> tuple[list[Axis], int]:
    """The result's axes, merged where they stay together, and the bytes that move as one.

    Those bytes are the axes that end both arrays. They are left out, and are the strides' unit.
    """
    merged: list[Axis] = []
    for axis in (Axis(shape[i], math.prod(shape[i + 1 :])) for i in axes if shape[i] > 1):
        if merged and merged[-1].stride == axis.size * axis.stride:
            axis = Axis(merged.pop().size * axis.size, axis.stride)
        merged.append(axis)
    run = merged.pop().size if merged and merged[-1].stride == 1 else 1
    return [Axis(size, stride // run) for size, stride in merged], run * itemsize
