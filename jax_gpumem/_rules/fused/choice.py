"""Chooses between a fused kernel, and products whose epilogue is left to XLA."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_gpumem._card import Card
from jax_gpumem._contraction import Labels
from jax_gpumem._cuda import gemm as cuda_gemm
from jax_gpumem._epilogue.expression import Expression
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import config_rules, support
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.fusion import Fusion, as_one_product, operand_stack
from jax_gpumem._gemm.product import FusedKernel, run_fused
from jax_gpumem._options import Implementation
from jax_gpumem._rules import lowering
from jax_gpumem._rules.choice import (
    BY_NAME,
    Choice,
    check_measured,
    check_not_partitioned,
    choose,
)
from jax_gpumem._rules.dot import xla_dot
from jax_gpumem._rules.dot_choice import (
    choose_dot,
    describe_copies,
    stored_product,
    why_by_default,
)
from jax_gpumem._rules.fused.primitive import Epilogue, Products, fused_p, rounded, run_eagerly
from jax_gpumem._rules.lowering import Site


def _choose(site: Site) -> Choice:
    """`choose` returns "xla" where the epilogue is not to be fused."""
    admit, choose_kernel = functools.partial(_admit, site), functools.partial(_choose_kernel, site)
    fused = choose(site.request, site.target, list, admit, choose_kernel)
    return _unfused(site, fused.reason) if fused.implementation == "xla" else fused


def _admit(site: Site, card: Card) -> None:
    if site.request.implementation == "pallas":
        support.check_card(card)
    support.check_card_for_cuda_gemm(card)
    if site.request.implementation is None:
        check_not_partitioned(site.target)
        check_measured(card)


def _product_site(site: Site, number: int) -> Site:
    """One product alone, in float32."""
    params = {key: x for key, x in site.params.items() if key not in ("epilogue", "dtype")}
    return dataclasses.replace(
        site,
        operands=(site.operands[0], site.operands[1 + number]),
        values=(site.values[0], site.values[1 + number]),
        results=(site.params["epilogue"].jaxpr.in_avals[number],),
        params=params,
    )


def _unfused(site: Site, cause: str) -> Choice:
    epilogue: Epilogue = site.params["epilogue"]
    product = _product_site(site, 0)

    def function(*arguments: jax.Array) -> list[jax.Array]:
        lhs, rhs, operands = epilogue.split(arguments)
        sums = Products(lhs, rhs, product.params | {"request": site.request}).compute()
        return rounded(epilogue(sums, operands), site.params["dtype"])

    first = choose_dot(xla_dot, product)
    reason = f"XLA runs the epilogue, because {cause}"
    reason += f"; as for the product, {first.reason}" * (first.reason != cause)
    return dataclasses.replace(first, reason=reason, function=function, keeps_types=True)


def _choose_kernel(site: Site, implementation: Implementation, card: Card) -> Choice:
    epilogue: Epilogue = site.params["epilogue"]
    request, contraction, found = site.request, site.params["contraction"], epilogue.extraction
    labels = [
        tuple(contraction.out[axis] for axis in leaf.axes if axis is not None)
        for leaf in found.leaves
    ]
    dtypes = [site.operands[1 + epilogue.products + leaf.source].dtype for leaf in found.leaves]
    product = stored_product(_product_site(site, 0))
    problem = product.arranged(implementation, site.params["dtype"], apart=labels)
    if problem is None:
        return _unfused(site, "an empty product needs no kernel")
    if problem.is_symbolic:
        raise Obstacle("the shapes are symbolic, and an epilogue's operands need fixed strides")
    if implementation == "cuda":
        problem = problem.with_result_unpadded()
    if request.config is not None:
        config_rules.check(request.config, card)

    def planned(expression: Expression) -> tuple[FusedKernel, GemmConfig]:
        stacks = tuple(map(functools.partial(operand_stack, problem), labels, dtypes))
        return _plan(site, implementation, problem, Fusion(expression, stacks), card)

    remark = ""
    second: Choice | None = None
    try:
        kernel, config = planned(found.expression)
    except Obstacle as obstacle:
        if epilogue.products == 1:
            raise
        # A launch of its own makes the second product, and the epilogue reads it.
        named = dataclasses.replace(request, implementation=implementation)
        second = choose_dot(xla_dot, dataclasses.replace(_product_site(site, 1), request=named))
        labels.append(contraction.out)
        dtypes.append(jnp.dtype(jnp.float32))
        kernel, config = planned(found.expression.with_product_as_operand(len(found.leaves)))
        remark = f"; the gate takes two launches, because {obstacle}"
    reason = BY_NAME
    if request.implementation is None:
        whole = as_one_product(problem, 1 if second else epilogue.products)
        reason = why_by_default(request, whole, config, card, fused=True)

    def function(lhs: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        rhs, sources = rest[: epilogue.products], rest[epilogue.products :]
        operands = [_without_unit_axes(sources[x.source], x.axes) for x in found.leaves]
        if second is not None:
            operands += jax.tree.leaves(second.function(lhs, rhs[1]))
            rhs = rhs[:1]
        labelled: list[tuple[jax.Array, Labels]] = list(zip(operands, labels, strict=True))
        return run_fused(kernel, problem, contraction, lhs, rhs, labelled)

    return Choice(implementation, reason + remark + describe_copies(problem), function, config)


def _plan(
    site: Site, implementation: Implementation, problem: Arrangement, fusion: Fusion, card: Card
) -> tuple[FusedKernel, GemmConfig]:
    request = site.request
    if implementation == "cuda":
        gemm = cuda_gemm.plan(problem, request.config, card, fusion)
        return functools.partial(cuda_gemm.run_fused, gemm), gemm.config
    if fusion.expression.products > 1:
        raise Obstacle("the Pallas kernel makes one product")
    from jax_gpumem.pallas import _gemm as pallas_gemm  # Late: Pallas is slow to import.

    config = pallas_gemm.plan(problem, request.config, card, request.interpret, fusion)
    return functools.partial(pallas_gemm.fused_gemm, problem, config, fusion), config


def _without_unit_axes(array: jax.Array, axes: Sequence[int | None]) -> jax.Array:
    return lax.squeeze(array, [i for i, axis in enumerate(axes) if axis is None])


lowering.register(fused_p, _choose)
fused_p.def_impl(run_eagerly)
