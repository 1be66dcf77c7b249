"""The factors of a product with an epilogue, which must see the whole sum."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray

from jax_gpumem._core.partition.factors import Factors, Operand
from jax_gpumem._core.partition.shard import Shard
from jax_gpumem._core.request import Request
from jax_gpumem._epilogue.evaluate import evaluate
from jax_gpumem._fusion.operands import spread
from jax_gpumem._fusion.primitive import Epilogue, Products, finished, fuse
from jax_gpumem._fusion.product import ProductOp
from jax_gpumem._fusion.shared_reductions import SharedReductions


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
        # The devices add their parts of the product, whatever becomes of it.
        shard = dataclasses.replace(shard, layout=dataclasses.replace(shard.layout, factors=alone))
        shared = SharedReductions(shard, out, epilogue.reductions)
        pairs = list(zip(read, leaves, strict=True))
        donated = next((x for x, leaf in pairs if leaf.source == epilogue.donated), None)

        def finish(*sums: jax.Array) -> list[jax.Array]:
            whole = [spread(x, leaf.axes, sums[0].shape) for x, leaf in pairs]
            return shared.local_outputs(evaluate(expression, sums, whole))

        def bind(lhs: jax.Array, _: jax.Array, *routing: jax.Array, **params: Any) -> Any:
            products = Products(product, lhs, rhs, params, routing)
            return fuse(products, finish, dtype, shared.local, donated)

        def part(*arrays: jax.Array, **params: Any) -> jax.Array:
            """After `accelerate`, the devices exchange no more than in the caller's program."""
            if request.is_from_accelerate:
                params["preferred_element_type"] = request.plain_dtype
            return product.primitive.bind(*arrays, **params)

        if shard.has_partial_sums:
            sums = (alone.local(shard, request, lhs, x, *extra, bind=part) for x in rhs)
            outputs = finish(*(x.astype(np.float32) for x in sums))
            return shared.merged(finished(outputs, dtype, shared.local))
        return shared.merged(alone.local(shard, request, lhs, rhs[0], *extra, bind=bind))

    reduced = list(dict.fromkeys(out[axis] for x in epilogue.reductions for axis in x.axes))
    return dataclasses.replace(
        alone,
        operands=operands,
        results=[*[out] * epilogue.stored, *(x.kept(out) for x in epilogue.reductions)],
        local=local,
        # Padding would count in a reduction.
        granules={**dict.fromkeys(reduced, 1), **alone.granules},
        reduced=reduced,
    )
