"""fp8 values and their scales are split alike, and only between blocks."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
from jax.core import ShapedArray

from jax_gpumem._core.partition.factors import Factors, Label, Labels, in_order
from jax_gpumem._core.partition.shard import Shard
from jax_gpumem._core.request import Request
from jax_gpumem._ops.fp8.primitive import Scaling, scaled_p
from jax_gpumem._ops.fp8.scaling import Block
from jax_gpumem._ops.ragged.axes import Bind, in_groups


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


def scaled_axes(*types: ShapedArray, scaling: Scaling, **params: Any) -> Factors:
    lhs: Labels = [*range(-types[0].ndim, -2), "r", "k"]
    rhs: Labels = [*range(-types[1].ndim, -2), "n", "k"]
    out: Labels = [*max(lhs, rhs, key=len)[:-2], "r", "n"]
    if scaling.grouped:
        # A device with some of the groups moves their rows to the front, which would break blocks.
        moves = scaling.blocks[0].rows in (1, types[0].shape[0])
        rhs, out = ["g" if moves else None, "n", "k"], ["r", "n"]
    labels, granules = [lhs, rhs, *[[None]] * scaling.grouped], []
    for values, block, scales in zip(
        (lhs, rhs), scaling.blocks, scaling.scales(types), strict=False
    ):
        labels.append(labels_of_scales(values, scales.shape))
        granules.append((labels[-1], block))

    def local(
        shard: Shard, request: Request, *operands: jax.Array, bind: Bind = scaled_p.bind
    ) -> Any:
        pairs = zip(operands, scaling.blocks, strict=False)
        own = scaling._replace(blocks=tuple(Block.within(x.shape, *block) for x, block in pairs))
        product = functools.partial(bind, request=request, scaling=own, **params)
        if scaling.grouped:
            return in_groups(product, shard, operands, labels, out, sizes_at=2)
        return shard.total(product(*operands))

    return Factors(in_order(*labels), [out], local, granules_of([*lhs, *rhs], granules))
