"""The factors of a product with an epilogue, which must see the whole sum."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray

from jax_gpumem._core.partition.factors import Factors, Operand
from jax_gpumem._core.partition.shard import Shard
from jax_gpumem._core.request import Request
from jax_gpumem._fusion.evaluate import evaluate
from jax_gpumem._fusion.operands import spread
from jax_gpumem._fusion.primitive import Epilogue, Products, fuse, rounded
from jax_gpumem._fusion.product import ProductOp


def fused_axes(
    *types: ShapedArray, epilogue: Epilogue, dtype: np.dtype, product: ProductOp[Any], **params: Any
) -> Factors:
    """The epilogue's jaxpr is of whole arrays, so the shards run what was extracted from it.

    An array that it reads in two ways, such as by rows and by columns, is passed once for each.
    """
    expression, leaves = epilogue.extraction.expression, epilogue.extraction.leaves
    count, routing = epilogue.products, product.routing_among(range(len(types)), params)
    assert product.axes is not None
    alone = product.axes(*(types[i] for i in (0, 1, *routing)), **params)
    (left, right, *rest), (out,) = alone.operands, alone.results
    operands = [left, *(right._replace(source=1 + i) for i in range(count))]
    operands += [x._replace(source=i) for x, i in zip(rest, routing, strict=True)]
    for leaf in leaves:
        labels = [None if axis is None else out[axis] for axis in leaf.axes]
        operands.append(Operand(1 + count + leaf.source, labels, follows_sum=True))

    def local(shard: Shard, request: Request, lhs: jax.Array, *others: jax.Array) -> Any:
        rhs, extra, read = others[:count], others[count:][: len(rest)], others[count + len(rest) :]

        def finish(*sums: jax.Array) -> list[jax.Array]:
            whole = [spread(x, y.axes, sums[0].shape) for x, y in zip(read, leaves, strict=True)]
            return evaluate(expression, sums, whole)

        def bind(lhs: jax.Array, _: jax.Array, *routing: jax.Array, **params: Any) -> Any:
            return fuse(Products(product, lhs, rhs, params, routing), finish, dtype)

        def part(*arrays: jax.Array, **params: Any) -> jax.Array:
            """After `accelerate`, the devices exchange no more than in the caller's program."""
            if request.is_from_accelerate:
                params["preferred_element_type"] = request.plain_dtype
            return product.primitive.bind(*arrays, **params)

        if shard.has_partial_sums:
            sums = (alone.local(shard, request, lhs, x, *extra, bind=part) for x in rhs)
            return rounded(finish(*(x.astype(np.float32) for x in sums)), dtype)
        return alone.local(shard, request, lhs, rhs[0], *extra, bind=bind)

    results = [out] * len(expression.results)
    return dataclasses.replace(alone, operands=operands, results=results, local=local)
