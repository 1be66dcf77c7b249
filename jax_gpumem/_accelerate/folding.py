"""Makes one fused step of each product, or gated pair, and the region that follows it."""

import collections
import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jax_gpumem._accelerate.kinds import Storage
from jax_gpumem._accelerate.program import Program, Step, Value, run
from jax_gpumem._accelerate.regions import Region, RegionFinder
from jax_gpumem._epilogue.expression import FLOATS
from jax_gpumem._ragged import Form
from jax_gpumem._rules.dot import dot_p
from jax_gpumem._rules.fused import Products, fuse
from jax_gpumem._rules.ragged.primitive import ragged_p

# By primitive: the op with one product, and with two.
_OPS = {
    dot_p: ("fused_matmul", "gated_matmul"),
    ragged_p: ("fused_ragged_dot", "gated_ragged_dot"),
}


def fold_epilogues(program: Program, storage: Storage) -> None:
    products = list(filter(_takes_an_epilogue, program.steps))
    finder, replacements = RegionFinder(program, storage, {*products}), {}
    alike = collections.defaultdict(set)
    for product in products:
        alike[_all_but_the_weights(product)].add(product)
    for product in products:
        others = alike[_all_but_the_weights(product)]
        if product not in others:
            continue
        others.remove(product)
        attempts = (*([product, other] for other in finder.partners(product, others)), [product])
        if region := next(filter(None, map(finder.find, attempts)), None):
            finder.accept(region)
            replacements[product] = [_fused(region)]
            others.difference_update(region.products)
    program.substitute(replacements)


def _takes_an_epilogue(step: Step) -> bool:
    """The caller's own uses of our ops stay as they are."""
    if step.equation.primitive not in _OPS or step.params["request"].plain_dtype is None:
        return False
    lhs, rhs, result = (x.aval for x in (*step.arguments[:2], *step.results))
    return (
        step.params.get("form") is not Form.DEPTH
        and lhs.dtype == rhs.dtype
        and {lhs.dtype, result.dtype} <= {*FLOATS}
        and not result.weak_type
        and all(isinstance(size, int) for size in (*lhs.shape, *rhs.shape))
    )


def _all_but_the_weights(product: Step) -> Hashable:
    """Equal for the two products of a gate."""
    lhs, rhs, *routing = product.arguments
    settings = product.equation.ctx, *sorted(product.params.items())
    return _origin(lhs), rhs.aval, *map(_origin, routing), *settings


def _origin(value: Value) -> Hashable:
    """Each layer converts or reshapes its input for itself."""
    step = value.step
    if step and step.name in ("convert_element_type", "pvary", "reshape"):
        return value.aval, step.params.get("dimensions"), _origin(step.arguments[0])
    return value


def _fused(region: Region) -> Step:
    first, count = region.products[0], len(region.products)
    (lhs, _, *routing), roots = first.arguments, [x.results[0] for x in region.products]
    plain_dtype = roots[0].aval.dtype
    op = _OPS[first.equation.primitive][count - 1]
    request = dataclasses.replace(first.params["request"], op=op, plain_dtype=plain_dtype)
    params = first.params | {"request": request, "preferred_element_type": jnp.dtype("float32")}
    # Their names would pile up on the product's, which is in force by then.
    steps = [dataclasses.replace(x, name_stack=type(x.name_stack)()) for x in region.steps]

    def function(lhs: jax.Array, *rest: Any) -> list[jax.Array]:
        rhs, operands = rest[:count], rest[count + len(routing) :]

        def epilogue(*sums: jax.Array) -> list[jax.Array]:
            given = zip(roots, (x.astype(plain_dtype) for x in sums), strict=True)
            return run(steps, dict([*given, *zip(region.operands, operands, strict=True)]), results)

        products = Products(lhs, rhs, params, rest[count:][: len(routing)])
        return fuse(products, epilogue, results[0].aval.dtype)

    weights, results = [x.arguments[1] for x in region.products], list(region.results)
    arguments = [lhs, *weights, *routing, *region.operands]
    return Step(first.equation, arguments, results, first.name_stack, function)
