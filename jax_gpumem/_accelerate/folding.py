"""Makes one fused step of each product, or gated pair, and the region that follows it."""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jax_gpumem._accelerate.poles import Marks, values_before_a_pole
from jax_gpumem._accelerate.regions import Region, RegionFinder
from jax_gpumem._accelerate.relu_masks import read_masks_from_results
from jax_gpumem._core.graph import Program, Step, Value, run
from jax_gpumem._core.op import OPS
from jax_gpumem._core.scopes import with_fused_name
from jax_gpumem._epilogue.expression import FLOATS
from jax_gpumem._epilogue.reductions import Reduction
from jax_gpumem._fusion.primitive import Products, fuse
from jax_gpumem._fusion.product import ProductOp
from jax_gpumem._rewriting.kinds import VIEWS, Storage, behind, origin


def fold_epilogues(
    program: Program,
    storage_now: Callable[[], Storage],
    may_fold: Callable[[Step], bool],
    outputs: Marks,
) -> None:
    """`outputs` says which of the program's go on to a pole."""
    products = [x for x in program.steps if _takes_an_epilogue(x) and may_fold(x)]
    if not products:
        return
    stored = read_masks_from_results(program, storage_now(), {*products})
    finder, replacements = RegionFinder(program, storage_now(), {*products}, stored, may_fold), {}
    wide, alike = _with_wide_sums(program, products, outputs), collections.defaultdict(set)
    for product in products:
        alike[_all_but_the_weights(product)].add(product)
    for product in products:
        others = alike[_all_but_the_weights(product)]
        if product not in others:
            continue
        others.remove(product)
        attempts = (*([product, other] for other in finder.partners(product, others)), [product])
        region = next(filter(None, map(finder.find, attempts)), None)
        op: Any = OPS[product.equation.primitive]
        if op.takes_reductions:
            region = finder.with_sums(region) if region else finder.only_sums(product)
        if region:
            finder.accept(region)
            replacements[product] = [_fused(region, wide.issuperset(region.products))]
            others.difference_update(region.products)
    program.substitute(replacements)


def _takes_an_epilogue(step: Step) -> bool:
    """The caller's own uses of our ops stay as they are."""
    op = OPS.get(step.equation.primitive)
    if not isinstance(op, ProductOp) or not step.params["request"].is_from_accelerate:
        return False
    lhs, rhs, result = (x.aval for x in (*step.arguments[:2], *step.results))
    return (
        op.fused_names(step.params) is not None
        and len(step.arguments) == 2 + op.routing_count(step.params)  # A sum of terms has more.
        and (lhs.dtype == rhs.dtype or op.has_narrow_weights)
        and {lhs.dtype, result.dtype} <= {*FLOATS}
        and not result.weak_type
        and all(isinstance(size, int) for size in (*lhs.shape, *rhs.shape))
    )


def _all_but_the_weights(product: Step) -> Hashable:
    """Equal for the two products of a gate."""
    lhs, rhs, *routing = product.arguments
    settings = product.equation.ctx, *sorted(product.params.items())
    return origin(lhs), rhs.aval, *map(origin, routing), *settings


def _with_wide_sums(program: Program, products: list[Step], outputs: Marks) -> set[Step]:
    """Those to which a kernel may add before it rounds them.

    A product that is written twice must be one number in both places. A sum in float16 could
    overflow where the plain one just does not.
    """
    before_a_pole = values_before_a_pole(program, outputs)
    operands = {x: tuple(map(_array_behind, x.arguments)) for x in products}
    copies = collections.Counter(operands.values())
    return {
        x
        for x in products
        if x.results[0].aval.dtype == jnp.bfloat16
        and x.results[0] not in before_a_pole
        and copies[operands[x]] == 1
    }


def _array_behind(value: Value) -> Value:
    return behind(value, "convert_element_type", *VIEWS)


def _fused(region: Region, has_wide_sums: bool) -> Step:
    first, count = region.products[0], len(region.products)
    (lhs, _, *routing), roots = first.arguments, [x.results[0] for x in region.products]
    plain_dtype = roots[0].aval.dtype
    op: Any = OPS[first.equation.primitive]
    name = op.fused_names(first.params)[count - 1]
    request = dataclasses.replace(
        first.params["request"], op=name, plain_dtype=plain_dtype, has_wide_sums=has_wide_sums
    )
    params = first.params | {"request": request, "preferred_element_type": jnp.dtype("float32")}
    # Their names would pile up on the product's, which is in force by then.
    steps = [dataclasses.replace(x, name_stack=type(x.name_stack)()) for x in region.steps]

    def function(lhs: jax.Array, *rest: Any) -> list[jax.Array]:
        rhs, operands = rest[:count], rest[count + len(routing) :]

        def epilogue(*sums: jax.Array) -> list[jax.Array]:
            given = zip(roots, (x.astype(plain_dtype) for x in sums), strict=True)
            return run(steps, dict([*given, *zip(region.operands, operands, strict=True)]), outputs)

        products = Products(op, lhs, rhs, params, rest[count:][: len(routing)])
        return fuse(products, epilogue, results[0].aval.dtype, reductions)

    outputs = [*region.results, *(x.arguments[0] for x in region.sums)]
    results = [*region.results, *(x.results[0] for x in region.sums)]
    reductions = [Reduction("sum", tuple(sorted(map(int, x.params["axes"])))) for x in region.sums]
    weights = [x.arguments[1] for x in region.products]
    arguments = [lhs, *weights, *routing, *region.operands]
    taken_over = [x.name_stack for x in (*region.products, *region.steps, *region.sums)]
    names = with_fused_name(first.name_stack, taken_over)
    return Step(first.equation, arguments, results, names, function)
