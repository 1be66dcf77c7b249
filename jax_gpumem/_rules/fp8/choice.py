"""Chooses the implementation of one product of scaled fp8 matrices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_gpumem._card import Card
from jax_gpumem._cuda.gemm import scaled as cuda_scaled
from jax_gpumem._cuda.gemm.kernel import Gemm
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import config_rules
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.fusion import Fusion
from jax_gpumem._options import Implementation
from jax_gpumem._rules import lowering
from jax_gpumem._rules.choice import BY_NAME, Choice, choose
from jax_gpumem._rules.dot_choice import admit_with_tma, describe_copies, why_by_default
from jax_gpumem._rules.fp8.product import ScaledProduct
from jax_gpumem._rules.fp8.scaled import scaled_p, xla_scaled_dot
from jax_gpumem._rules.lowering import Site


def choose_scaled(site: Site) -> Choice:
    xla = functools.partial(xla_scaled_dot, **site.params)
    choose_kernel = functools.partial(_choose_kernel, site)
    return choose(
        site.request, site.target, xla, functools.partial(admit_with_tma, site), choose_kernel
    )


def product_at(site: Site) -> ScaledProduct:
    return ScaledProduct(site.operands, site.params["scaling"])


def arranged(site: Site, implementation: Implementation, dtype: np.dtype) -> Arrangement | None:
    if implementation == "pallas":
        raise Obstacle("there is no Pallas kernel for fp8")
    return product_at(site).arranged(dtype)


def plan_kernel(site: Site, problem: Arrangement, card: Card, fusion: Fusion | None = None) -> Gemm:
    return cuda_scaled.plan(problem, product_at(site).scales(), site.request.config, card, fusion)


def why_the_default_runs(
    site: Site, problem: Arrangement, config: GemmConfig, card: Card, fused: bool = False
) -> str:
    """Raises an `Obstacle` if XLA may be faster."""
    if any(product_at(site).scales()):
        return "XLA would first multiply the values by their scales"
    return why_by_default(site.request, problem, config, card, fused)


def _choose_kernel(site: Site, implementation: Implementation, card: Card) -> Choice:
    request, (out,) = site.request, site.results
    problem = arranged(site, implementation, out.dtype)
    if problem is None:
        empty = "an empty product needs no kernel"
        return Choice(implementation, empty, lambda *_: jnp.zeros(out.shape, out.dtype))
    if request.config is not None:
        config_rules.check(request.config, card)  # Tracing may have assumed another card.
    gemm, reason = plan_kernel(site, problem, card), BY_NAME
    if request.implementation is None:
        reason = why_the_default_runs(site, gemm.problem, gemm.config, card)

    def function(lhs: jax.Array, rhs: jax.Array, *extra: jax.Array) -> jax.Array:
        return product_at(site).run(gemm, lhs, [rhs], extra)[0]

    return Choice(implementation, reason + describe_copies(gemm.problem), function, gemm.config)


lowering.register(scaled_p, choose_scaled)
