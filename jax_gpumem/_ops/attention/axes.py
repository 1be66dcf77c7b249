"""Attention splits between devices by batch and by heads, and never within a group of heads."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.core import ShapedArray

from jax_gpumem._core.partition.factors import Factors, Label, Labels, in_order
from jax_gpumem._core.partition.shard import Shard
from jax_gpumem._core.request import Request
from jax_gpumem._ops.attention.primitive import (
    AttentionPrimitive,
    attention_p,
    backward_p,
    paged_p,
)

_BY_QUERY: Labels = ("b", None, "h", None)
_FORWARD_RESULTS: Sequence[Labels] = (_BY_QUERY, ("b", "h", None), ("b", "h", None))


def forward_axes(*types: ShapedArray, **params: Any) -> Factors:
    labels = _inputs(types) + _operands(types[attention_p.arrays :])
    results = [*_FORWARD_RESULTS, *[_BY_QUERY] * params["with_remainder"]]
    return _factors(attention_p, labels, results, types, params)


def paged_axes(*types: ShapedArray, **params: Any) -> Factors:
    pages = _unless_shared(("h", None, None, None), types[1])
    labels = [_BY_QUERY, pages, pages, ("b", None), *_operands(types[paged_p.arrays :])]
    return _factors(paged_p, labels, _FORWARD_RESULTS, types, params)


def backward_axes(*types: ShapedArray, **params: Any) -> Factors:
    inputs, operands = _inputs(types), _operands(types[backward_p.arrays :])
    labels = [*inputs, *_FORWARD_RESULTS, _BY_QUERY, _BY_QUERY, *operands]
    results = [*inputs, *(operands[i] for i in params["moving"])]
    return _factors(backward_p, labels, results, types, params)


def _inputs(types: Sequence[ShapedArray]) -> list[Labels]:
    by_key = ("b", *_unless_shared(_BY_QUERY, types[1])[1:])
    return [_BY_QUERY, by_key, by_key]


def _operands(types: Sequence[ShapedArray]) -> list[Labels]:
    return [_unless_shared(("b", "h", None, None), x) for x in types]


def _unless_shared(labels: Labels, array: ShapedArray) -> Labels:
    """An axis of size 1 serves every shard."""
    return tuple(None if size == 1 else x for x, size in zip(labels, array.shape, strict=True))


def _factors(
    primitive: AttentionPrimitive,
    labels: Sequence[Labels],
    results: Sequence[Labels],
    types: Sequence[ShapedArray],
    params: dict[str, Any],
) -> Factors:
    def local(shard: Shard, request: Request, *arrays: jax.Array) -> list[jax.Array]:
        parts = primitive.bind(*arrays, request=request, **params)
        return [shard.total(part, result) for result, part in enumerate(parts)]

    heads, key_heads = types[0].shape[2], dict(zip(labels[1], types[1].shape, strict=True)).get("h")
    granules: dict[Label, int] = {"b": 1, "h": heads // key_heads if key_heads else 1}
    return Factors(in_order(*labels), results, local, granules)
