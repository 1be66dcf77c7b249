"""Chooses the implementation of one product."""

import functools

import jax
import jax.numpy as jnp

from jax_gpumem._card import Card
from jax_gpumem._cuda import gemm as cuda_gemm
from jax_gpumem._errors import Obstacle, UnsupportedError
from jax_gpumem._gemm import config_rules, support, tunings
from jax_gpumem._gemm.against_xla import why_xla_may_be_faster
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.product import Kernel, run
from jax_gpumem._gemm.tunings import Tuning
from jax_gpumem._options import Implementation
from jax_gpumem._rules.choice import (
    BY_NAME,
    Choice,
    Function,
    check_measured,
    choose,
)
from jax_gpumem._rules.lowering import Site
from jax_gpumem._rules.memory_order import memory_order
from jax_gpumem._rules.product import Product
from jax_gpumem._rules.request import Request

_WAY_OUT = "by name, or where autotune has checked them"


def check_while_tracing(request: Request, product: Product) -> None:
    """Refuses what no GPU could run, at the user's own line rather than at lowering."""
    if request.implementation in ("cuda", "pallas"):
        try:
            product.arranged(request.implementation)
        except Obstacle as obstacle:
            request.allow_fallback(obstacle)
    elif request.implementation is None:
        try:
            support.check_not_too_long(product.operand_shapes)
        except Obstacle as obstacle:
            # XLA's own GPU product overflows too, with an error that names nothing.
            if request.card or jax.default_backend() == "gpu":
                raise UnsupportedError(
                    f"{request.op} cannot run on a GPU: {obstacle}. Split that axis, or pass"
                    ' implementation="xla" to leave it to XLA.'
                ) from None


def choose_dot(xla_dot: Function, site: Site) -> Choice:
    xla = functools.partial(xla_dot, **site.params)
    admit, choose_kernel = functools.partial(_admit, site), functools.partial(_choose_kernel, site)
    return choose(site.request, site.target, xla, admit, choose_kernel)


def stored_product(site: Site) -> Product:
    """With its operands as they lie in memory."""
    contraction, (lhs, rhs), (out,) = site.params["contraction"], site.operands, site.results
    return Product(lhs, rhs, out, contraction, site.params["precision"]).with_operands_as(
        memory_order(site.values[0], contraction.lhs), memory_order(site.values[1], contraction.rhs)
    )


def plan_kernel(
    implementation: Implementation,
    problem: Arrangement,
    config: GemmConfig | None,
    card: Card,
    interpret: bool = False,
) -> tuple[Kernel, Arrangement, GemmConfig]:
    """The kernel, the arrangement that it takes, and its completed config."""
    if implementation == "cuda":
        gemm = cuda_gemm.plan(problem, config, card)
        return gemm, gemm.problem, gemm.config
    from jax_gpumem.pallas import _gemm as pallas_gemm  # Late: Pallas is slow to import.

    config = pallas_gemm.plan(problem, config, card, interpret)
    return functools.partial(pallas_gemm.gemm, problem, config), problem, config


def admit_with_tma(site: Site, card: Card) -> None:
    """For the products that have no kernel for older cards, and no tunings."""
    support.check_card(card)
    if site.request.implementation is None:
        check_measured(card)


def _admit(site: Site, card: Card) -> None:
    if site.request.implementation == "pallas":
        support.check_card(card)
    support.check_card_for_cuda_gemm(card)
    if site.request.implementation is None and _tuning(site, "cuda", card) is None:
        check_measured(card, _WAY_OUT)


def _tuning(site: Site, implementation: Implementation, card: Card) -> Tuning | None:
    if site.request.config is not None or site.request.interpret:
        return None
    return tunings.find(card, stored_product(site).key, implementation)


def _choose_kernel(site: Site, implementation: Implementation, card: Card) -> Choice:
    request, (out,) = site.request, site.results
    problem = stored_product(site).arranged(implementation)
    named = request.implementation is not None
    if problem is None:
        empty = "an empty product needs no kernel"
        if not named:
            raise Obstacle(empty)
        return Choice(implementation, empty, lambda *_: jnp.zeros(out.shape, out.dtype))

    tuning = _tuning(site, implementation, card)
    rounds_first = implementation == "pallas" and problem.a.dtype == jnp.float32
    if not named:
        _check_default_may_run(site, card, tuning, rounds_first)
    if request.config is not None:
        config_rules.check(request.config, card)  # Tracing may have assumed another card.
    config = tuning.config if tuning else request.config
    kernel, problem, config = plan_kernel(implementation, problem, config, card, request.interpret)
    if named:
        reason = f"{BY_NAME}; {tuning}" if tuning else BY_NAME
    else:
        reason = str(tuning) if tuning else why_by_default(request, problem, config, card)
    reason += describe_copies(problem) + "; both operands are copied to round them" * rounds_first
    function = functools.partial(run, kernel, problem, site.params["contraction"])
    return Choice(implementation, reason, function, config)


def _check_default_may_run(
    site: Site, card: Card, tuning: Tuning | None, rounds_first: bool
) -> None:
    if tuning is not None:
        if not tuning.beats_xla:
            raise Obstacle(str(tuning))
        return
    check_measured(card, _WAY_OUT)
    if rounds_first and site.request.config is None:
        raise Obstacle("the kernel would have to round both operands first")


def why_by_default(
    request: Request, problem: Arrangement, config: GemmConfig, card: Card, fused: bool = False
) -> str:
    """For a planned kernel. Raises an `Obstacle` if XLA may be faster."""
    if request.config is not None:
        return "a config was given"
    if slower := why_xla_may_be_faster(problem, config, card, fused, request.plain_dtype):
        raise Obstacle(slower)
    return "measured level with XLA, or ahead, on products like this"


def describe_copies(problem: Arrangement) -> str:
    lhs, rhs = (problem.b, problem.a) if problem.swapped else (problem.a, problem.b)
    stacks = {"the left operand": lhs, "the right operand": rhs, "the result": problem.c}
    return "".join(
        f"; {name} is copied to {'transpose' if stack.transposed else 'pad'} it"
        for name, stack in stacks.items()
        if stack.copied
    )
