"""Chooses between a fused kernel, and products whose epilogue is left to XLA."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gpumem._card import Card
from jax_gpumem._epilogue.expression import FLOATS, Expression
from jax_gpumem._errors import Obstacle, UnsupportedError
from jax_gpumem._gemm import config_rules
from jax_gpumem._gemm.fusion import Fusion, as_one_product, operand_stack
from jax_gpumem._options import Implementation
from jax_gpumem._rules import lowering
from jax_gpumem._rules.choice import BY_NAME, Choice, choose
from jax_gpumem._rules.fused.kinds import Kind, Planned, kind_of
from jax_gpumem._rules.fused.operands import without_unit_axes
from jax_gpumem._rules.fused.primitive import (
    Epilogue,
    fused_p,
    routing_among,
    run_eagerly,
    run_unfused,
)
from jax_gpumem._rules.lowering import Site


def _choose(site: Site) -> Choice:
    """`choose` returns "xla" where the epilogue is not to be fused."""
    admit, choose_kernel = _product(site, 0).admit, functools.partial(_choose_kernel, site)
    try:
        fused = choose(site.request, site.target, list, admit, choose_kernel)
    except UnsupportedError as error:
        if site.request.plain_dtype is None:
            raise
        # The caller of `accelerate` named a kernel for the product, and asked for no epilogue.
        return _unfused(site, str(error.__context__))
    return _unfused(site, fused.reason) if fused.implementation == "xla" else fused


def _product(site: Site, number: int) -> Kind:
    """One product alone, in float32."""
    routing = routing_among(range(len(site.operands)), site.params)
    places = 0, 1 + number, *routing
    alone = dataclasses.replace(
        site,
        operands=[site.operands[i] for i in places],
        values=[site.values[i] for i in places],
        results=(site.params["epilogue"].jaxpr.in_avals[number],),
        params={key: x for key, x in site.params.items() if key not in ("epilogue", "dtype")},
    )
    return kind_of(alone)


def _unfused(site: Site, cause: str) -> Choice:
    product, epilogue, dtype = _product(site, 0), site.params["epilogue"], site.params["dtype"]
    params = product.site.params | {"request": site.request}
    function = functools.partial(run_unfused, epilogue, dtype, params, None)
    first = _as_it_runs_alone(product).choose_alone()
    reason = f"XLA runs the epilogue, because {cause}"
    reason += f"; as for the product, {first.reason}" * (first.reason != cause)
    return dataclasses.replace(first, reason=reason, function=function, keeps_types=True)


def _as_it_runs_alone(product: Kind) -> Kind:
    site, dtype = product.site, product.site.request.plain_dtype
    if dtype is None:
        return product
    params = site.params | {"preferred_element_type": dtype}
    return kind_of(
        dataclasses.replace(site, params=params, results=(site.results[0].update(dtype=dtype),))
    )


def _choose_kernel(site: Site, implementation: Implementation, card: Card) -> Choice:
    epilogue: Epilogue = site.params["epilogue"]
    request, product, found = site.request, _product(site, 0), epilogue.extraction
    labels = [
        tuple(product.result_labels[axis] for axis in leaf.axes if axis is not None)
        for leaf in found.leaves
    ]
    dtypes = [site.operands[1 + epilogue.products + leaf.source].dtype for leaf in found.leaves]
    # A kernel stores all its results in one float type. Each of those holds any 8-bit integer.
    is_wide = any(x.dtype not in FLOATS and x.dtype.itemsize > 1 for x in site.results)
    stored_as = jnp.dtype(jnp.float32) if is_wide else site.params["dtype"]
    problem = product.arranged(implementation, stored_as, labels)
    if problem is None:
        return _unfused(site, "an empty product needs no kernel")
    if problem.is_symbolic:
        raise Obstacle("the shapes are symbolic, and an epilogue's operands need fixed strides")
    if request.config is not None:
        config_rules.check(request.config, card)
    elif request.implementation is None and (calls := found.expression.calls):
        raise Obstacle(f"the kernel has too few warps to be quick at {calls[0]}")

    def planned(expression: Expression) -> Planned:
        if implementation == "pallas" and expression.products > 1:
            raise Obstacle("the Pallas kernel makes one product")
        stacks = tuple(map(functools.partial(operand_stack, problem), labels, dtypes))
        return product.plan(implementation, problem, Fusion(expression, stacks), card)

    remark, expression = "", found.expression.with_results_as_floats()
    second: Choice | None = None
    try:
        kernel = planned(expression)
    except Obstacle as obstacle:
        if epilogue.products == 1:
            raise
        # A launch of its own makes the second product, and the epilogue reads it.
        named = dataclasses.replace(request, implementation=implementation)
        second = _product(dataclasses.replace(site, request=named), 1).choose_alone()
        labels.append(product.result_labels)
        dtypes.append(jnp.dtype(jnp.float32))
        kernel = planned(expression.with_product_as_operand(len(found.leaves)))
        remark = f"; the gate takes two launches, because {obstacle}"
    reason = BY_NAME
    if request.implementation is None:
        whole = as_one_product(problem, 1 if second else epilogue.products)
        reason = product.why_by_default(whole, kernel.config, card)

    def function(lhs: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        rhs, sources = rest[: epilogue.products], rest[epilogue.products :]
        routing = routing_among(rest, site.params)
        operands = [without_unit_axes(sources[x.source], x.axes) for x in found.leaves]
        if second is not None:
            operands += jax.tree.leaves(second.function(lhs, rhs[1], *routing))
            rhs = rhs[:1]
        stored = kernel.run(lhs, rhs, routing, list(zip(operands, labels, strict=True)))
        return [_restored(x, y.dtype) for x, y in zip(stored, site.results, strict=True)]

    return Choice(implementation, reason + remark + kernel.copies, function, kernel.config)


def _restored(stored: jax.Array, dtype: np.dtype) -> jax.Array:
    """Undoes `Expression.with_results_as_floats`."""
    is_bits = dtype not in FLOATS and dtype.itemsize == 4
    return lax.bitcast_convert_type(stored, dtype) if is_bits else stored.astype(dtype)


lowering.register(fused_p, _choose)
fused_p.def_impl(run_eagerly)
