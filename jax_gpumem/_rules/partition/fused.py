"""The factors of a product with an epilogue, which must see the whole sum."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray

from jax_gpumem._rules.dot import dot_p
from jax_gpumem._rules.fp8.scaled import scaled_p
from jax_gpumem._rules.fused.operands import spread
from jax_gpumem._rules.fused.primitive import (
    Epilogue,
    Products,
    fuse,
    fused_p,
    rounded,
    routing_among,
)
from jax_gpumem._rules.partition.evaluate import evaluate
from jax_gpumem._rules.partition.factors import Factors, Operand, describers, describes
from jax_gpumem._rules.partition.shard import Shard
from jax_gpumem._rules.ragged.primitive import ragged_p
from jax_gpumem._rules.request import Request


@describes(fused_p)
def _fused(*types: ShapedArray, epilogue: Epilogue, dtype: np.dtype, **params: Any) -> Factors:
    """The epilogue's jaxpr is of whole arrays, so the shards run what was extracted from it.

    An array that it reads in two ways, such as by rows and by columns, is passed once for each.
    """
    expression, leaves = epilogue.extraction.expression, epilogue.extraction.leaves
    count, routing = epilogue.products, routing_among(range(len(types)), params)
    primitive = scaled_p if "scaling" in params else ragged_p if routing else dot_p
    product = describers[primitive](*(types[i] for i in (0, 1, *routing)), **params)
    (left, right, *rest), (out,) = product.operands, product.results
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
            return fuse(Products(lhs, rhs, params, routing), finish, dtype)

        def part(*arrays: jax.Array, **params: Any) -> jax.Array:
            """After `accelerate`, the devices exchange no more than in the caller's program."""
            if request.plain_dtype is not None:
                params["preferred_element_type"] = request.plain_dtype
            return primitive.bind(*arrays, **params)

        if shard.has_partial_sums:
            sums = (product.local(shard, request, lhs, x, *extra, bind=part) for x in rhs)
            return rounded(finish(*(x.astype(np.float32) for x in sums)), dtype)
        return product.local(shard, request, lhs, rhs[0], *extra, bind=bind)

    results = [out] * len(expression.results)
    return dataclasses.replace(product, operands=operands, results=results, local=local)
