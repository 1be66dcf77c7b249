"""Chooses the implementation of one ragged product."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_gpumem._card import Card
from jax_gpumem._contraction import Labels
from jax_gpumem._cuda.gemm import ragged as cuda_ragged
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import config_rules
from jax_gpumem._gemm.against_xla import why_xla_may_be_faster_in_groups
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.fusion import Fusion
from jax_gpumem._gemm.product import FusedKernel, run, run_fused, to_stacks
from jax_gpumem._gemm.ragged_planner import RaggedArrangement
from jax_gpumem._options import Implementation
from jax_gpumem._ragged import Form, Side
from jax_gpumem._rules import indexed, lowering
from jax_gpumem._rules.choice import (
    BY_NAME,
    Choice,
    card_to_compile_for,
    choose,
)
from jax_gpumem._rules.dot_choice import admit_with_tma, describe_copies
from jax_gpumem._rules.lowering import Site
from jax_gpumem._rules.ragged.primitive import (
    BY_ROWS,
    ragged_p,
    terms_of,
    with_rows_gathered,
    xla_ragged_dot,
)
from jax_gpumem._rules.ragged.product import RaggedProduct, contraction_of
from jax_gpumem._rules.request import Request


class RaggedKernel(NamedTuple):
    launch: FusedKernel
    """Takes the stacks `a` and `b`, the sizes and any indices, and an epilogue's operands."""
    config: GemmConfig
    problem: RaggedArrangement
    indexed: Side | None

    @property
    def copies(self) -> str:
        gathers_first = self.indexed is not self.problem.gathered
        return "; XLA gathers the rows first" * gathers_first + describe_copies(self.problem)

    def run(
        self,
        lhs: jax.Array,
        rhs: Sequence[jax.Array],
        routing: Sequence[jax.Array],
        operands: Sequence[tuple[jax.Array, Labels]] = (),
    ) -> list[jax.Array]:
        if self.problem.gathered is None:
            lhs, *rhs = with_rows_gathered((lhs, *rhs), self.indexed, *routing[1:])
            routing = routing[:1]
        matrices = 1 + len(rhs)

        def kernel(*stacks: jax.Array) -> list[jax.Array]:
            return self.launch(*stacks[:matrices], *routing, *stacks[matrices:])

        contraction, shape = contraction_of(self.problem), self.problem.c.unpadded_shape
        return run_fused(kernel, self.problem, contraction, lhs, rhs, operands, shape)

    def run_terms(self, *operands: jax.Array) -> jax.Array:
        """Takes the primitive's operands."""
        (*first, lhs, rhs, sizes), problem = operands, self.problem
        contraction = contraction_of(problem)
        stacks = to_stacks(problem, contraction, *first)

        def kernel(*second: jax.Array) -> jax.Array:
            return self.launch(*stacks, *second, sizes)[0]

        return run(kernel, problem, contraction, lhs, rhs)


def choose_ragged(site: Site) -> Choice:
    if site.params["indexed"] is Side.OUT:
        return _followed_by_sums(site)
    if len(terms_of(site.operands, site.params["indexed"])) > 1:
        return _choose_for_terms(site)
    is_a_rewrite = site.request.plain_dtype is not None
    xla = functools.partial(xla_ragged_dot, is_a_rewrite=is_a_rewrite, **site.params)
    choose_kernel = functools.partial(_choose_kernel, site)
    return choose(
        site.request, site.target, xla, functools.partial(admit_with_tma, site), choose_kernel
    )


def why_the_default_runs(
    site: Site, problem: RaggedArrangement, config: GemmConfig, card: Card
) -> str:
    """For a planned kernel. Raises an `Obstacle` if XLA may be faster."""
    if site.request.config is not None:
        return "a config was given"
    if slower := why_xla_may_be_faster_in_groups(problem, config, card):
        raise Obstacle(slower)
    return "XLA would multiply every row by every group's weights"


def product_at(site: Site) -> RaggedProduct:
    params = (site.params[name] for name in ("form", "indexed", "precision"))
    return RaggedProduct(site.operands, site.results[0], *params)


def plan_kernel(
    site: Site,
    implementation: Implementation,
    problem: RaggedArrangement,
    card: Card,
    fusion: Fusion | None = None,
) -> RaggedKernel:
    request, side = site.request, site.params["indexed"]
    if implementation == "cuda":
        gemm = cuda_ragged.plan(problem, request.config, card, fusion)
        return RaggedKernel(gemm.run, gemm.config, problem, side)
    from jax_gpumem.pallas import _ragged as pallas  # Late: Pallas is slow to import.

    config = pallas.plan(problem, problem.form, request.config, card, request.interpret, fusion)
    launch = functools.partial(pallas.ragged_gemm, problem, problem.form, config, fusion)
    return RaggedKernel(launch, config, problem, side)


def _choose_kernel(site: Site, implementation: Implementation, card: Card) -> Choice:
    problem, (out,) = product_at(site).arranged(implementation), site.results
    if problem is None:
        empty = "an empty product needs no kernel"
        return Choice(implementation, empty, lambda *_: jnp.zeros(out.shape, out.dtype))
    if site.request.config is not None:
        config_rules.check(site.request.config, card)  # Tracing may have assumed another card.
    kernel, reason = plan_kernel(site, implementation, problem, card), BY_NAME
    if site.request.implementation is None:
        reason = why_the_default_runs(site, problem, kernel.config, card)

    def function(lhs: jax.Array, rhs: jax.Array, *routing: jax.Array) -> jax.Array:
        return kernel.run(lhs, [rhs], routing)[0]

    return Choice(implementation, reason + kernel.copies, function, kernel.config)


def _choose_for_terms(site: Site) -> Choice:
    """The CUDA kernels add two terms of ragged rows as one longer K. Others take a launch each."""
    request, indexed = site.request, site.params["indexed"]
    terms = terms_of(site.operands, indexed)
    alone = dataclasses.replace(site, operands=terms[0], values=terms_of(site.values, indexed)[0])
    first = choose_ragged(alone)
    is_joined = len(terms) == 2 and indexed is None and site.params["form"] is not Form.DEPTH
    problem = product_at(alone).arranged("cuda") if first.implementation == "cuda" else None
    if is_joined and problem is not None:
        problem = dataclasses.replace(problem, terms=2)
        kernel = plan_kernel(alone, "cuda", problem, card_to_compile_for(site.target))
        reason = f"{first.reason}; it adds two products"
        return Choice("cuda", reason, kernel.run_terms, kernel.config)

    def function(*operands: jax.Array) -> jax.Array:
        product = functools.partial(ragged_p.bind, request=request, **site.params)
        return functools.reduce(jnp.add, itertools.starmap(product, terms_of(operands, indexed)))

    reason = f"{first.reason}; XLA adds {len(terms)} such products"
    return dataclasses.replace(first, reason=reason, function=function, keeps_types=True)


def _followed_by_sums(site: Site) -> Choice:
    """The product writes every row, and `segment_sum` adds them in a fixed order."""
    request, (out,), size = site.request, site.results, site.params["segments"]
    product = dataclasses.replace(
        site,
        operands=site.operands[:-1],
        values=site.values[:-1],
        results=(out.update(shape=(site.operands[0].shape[0], out.shape[1])),),
        params=site.params | {"indexed": None, "segments": None},
    )

    def function(*operands: jax.Array) -> jax.Array:
        rows = ragged_p.bind(*operands[:-1], request=request, **product.params)
        sums = request_for_sums(request)
        return indexed.segment_sum(rows, operands[-1], indexing=BY_ROWS, size=size, request=sums)

    first = choose_ragged(product)
    reason = f"{first.reason}; segment_sum then adds the rows"
    return dataclasses.replace(first, reason=reason, function=function, keeps_types=True)


def request_for_sums(request: Request) -> Request:
    """Pallas has no kernel for them."""
    implementation = "xla" if request.implementation == "pallas" else request.implementation
    return Request(request.op, implementation, None, request.card, interpret=False)


lowering.register(ragged_p, choose_ragged)
