"""The record of the ragged product."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jax_gpumem._card import Card
from jax_gpumem._core.choice import Choice, card_to_run_on, with_options
from jax_gpumem._core.contraction import Labels, Side
from jax_gpumem._core.define import define
from jax_gpumem._core.kernel_op import Task
from jax_gpumem._core.op import Site
from jax_gpumem._core.request import Request
from jax_gpumem._errors import Obstacle
from jax_gpumem._fusion.product import ProductOp, Stores
from jax_gpumem._fusion.typical_routing import typical_indices, typical_sizes
from jax_gpumem._gemm import cost, support
from jax_gpumem._gemm.against_xla import (
    MARGIN,
    check_worth_compiling,
    copy_time,
    copying_time,
    perfect_time,
)
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._ops.movement import indexed
from jax_gpumem._ops.ragged import planner, rewrite
from jax_gpumem._ops.ragged.axes import ragged_axes
from jax_gpumem._ops.ragged.fan_out import fan_out
from jax_gpumem._ops.ragged.forms import Form
from jax_gpumem._ops.ragged.kernel import arranged, plan_kernel
from jax_gpumem._ops.ragged.planner import RaggedArrangement
from jax_gpumem._ops.ragged.primitive import (
    BY_ROWS,
    as_jax_product,
    indexing_steps,
    ragged_p,
    routing_count,
    terms_of,
    xla_ragged_dot,
)
from jax_gpumem._options import Implementation


class Ragged(ProductOp[RaggedArrangement]):
    primitive = ragged_p
    rewrites = (*rewrite.REWRITES, rewrite.JOIN_TERMS)
    axes = staticmethod(ragged_axes)
    as_jax_op = staticmethod(as_jax_product)
    kernel = staticmethod(plan_kernel)
    checked_like = "ragged_dot_general"
    checked_steps = staticmethod(indexing_steps)

    def reference(self, *operands: jax.Array, request: Request, **params: Any) -> jax.Array:
        """What the op means, for a single term."""
        return xla_ragged_dot(*operands, is_from_accelerate=request.is_from_accelerate, **params)

    def abstract_eval(self, *operands: ShapedArray, **params: Any) -> Any:
        return super().abstract_eval(*terms_of(operands, params["indexed"])[0], **params)

    def search(self, site: Site) -> Any:
        """It tunes the product on which the choice for a sum of terms or of rows rests."""
        product = _before_sums(site) if site.params["indexed"] is Side.OUT else site
        return super().search(_first_term(product))

    def price(self, task: Task[RaggedArrangement], table: cost.Table) -> np.ndarray:
        return planner.microseconds(task.problem, table, task.card)

    def made_valid(self, site: Site, drawn: Sequence[jax.Array]) -> Sequence[Any]:
        lhs, rhs, sizes, *indices = drawn
        rows = len(indices[0] if indices else lhs)
        picks = (typical_indices(rows, len(drawn[site.params["indexed"]])) for _ in indices)
        return lhs, rhs, typical_sizes(rows, len(sizes)), *picks

    def choose(self, site: Site) -> Choice:
        if site.params["indexed"] is Side.OUT:
            return _followed_by_sums(site)
        if len(terms_of(site.operands, site.params["indexed"])) > 1:
            return _choose_for_terms(site)
        return super().choose(site)

    def admit(self, site: Site, card: Card) -> None:
        support.check_card_for_cuda_gemm(card)
        if site.request.implementation is not None:
            return
        config = site.request.config
        if card.has_tma_gemm and isinstance(config, GemmConfig) and config.mma_sync:
            raise Obstacle(f"on {card.arch}, the ragged mma.sync kernel is chosen only by name")

    def problem(
        self, site: Site, implementation: Implementation, stores: Stores | None = None
    ) -> RaggedArrangement | None:
        return arranged(site, implementation, (stores or site.results[0]).dtype)

    def why_default(self, task: Task[Any], config: GemmConfig, fused: bool) -> str:
        """XLA makes a masked copy of the rows for each group, and multiplies them all."""
        problem, card = task.problem, task.card
        masking = copy_time(problem.a.nbytes * problem.batch_size / 2, card)
        theirs = masking + perfect_time(problem, card)
        check_worth_compiling(theirs)
        (ours,) = planner.microseconds(problem, cost.Table([config], card), card)
        if ours + copying_time(problem, card) > MARGIN * theirs:
            raise Obstacle("the groups are few, and the kernel's tiles would not fill the card")
        return "XLA would multiply every row by every group's weights"

    def traits(self, task: Task[RaggedArrangement], config: GemmConfig) -> list[str]:
        problem = task.problem
        own = ["gathering"] * (problem.gathered is not None) + ["two terms"] * (problem.terms > 1)
        return [*super().traits(task, config), problem.form.value, *own]

    def result_labels(self, site: Site) -> Labels:
        return site.params["form"].contraction().out

    def routing_count(self, params: dict[str, Any]) -> int:
        return routing_count(params["indexed"])

    def multiply_each(
        self, lhs: jax.Array, rhs: Sequence[jax.Array], routing: Sequence[jax.Array], **params: Any
    ) -> list[jax.Array]:
        if len(rhs) > 1:
            return fan_out(lhs, *rhs, *routing, **params)
        return super().multiply_each(lhs, rhs, routing, **params)

    def fused_names(self, params: dict[str, Any]) -> tuple[str, str] | None:
        return None if params["form"] is Form.DEPTH else ("fused_ragged_dot", "gated_ragged_dot")


def _first_term(site: Site) -> Site:
    indexed = site.params["indexed"]
    operands, values = terms_of(site.operands, indexed)[0], terms_of(site.values, indexed)[0]
    return dataclasses.replace(site, operands=operands, values=values)


def _choose_for_terms(site: Site) -> Choice:
    """The CUDA kernels add two terms of ragged rows as one longer K. Others take a launch each."""
    request, indexed = site.request, site.params["indexed"]
    terms = terms_of(site.operands, indexed)
    alone = _first_term(site)
    first = RAGGED.choose(alone)
    is_joined = len(terms) == 2 and indexed is None and site.params["form"] is not Form.DEPTH
    problem = RAGGED.problem(alone, "cuda") if first.implementation == "cuda" else None
    if is_joined and problem is not None:
        problem = dataclasses.replace(problem, terms=2)
        card = card_to_run_on(request, site.target)
        plan = RAGGED.plan(task := Task(alone, "cuda", problem, card))
        run = with_options(plan.function, card, interpret=request.interpret)
        with contextlib.suppress(Obstacle), RAGGED.choosing(task, plan, is_tuned=False):
            return Choice("cuda", f"{first.reason}; it adds two products", run, plan.config)

    def function(*operands: jax.Array) -> jax.Array:
        product = functools.partial(ragged_p.bind, request=request, **site.params)
        return functools.reduce(jnp.add, itertools.starmap(product, terms_of(operands, indexed)))

    reason = f"{first.reason}; XLA adds {len(terms)} such products"
    return dataclasses.replace(first, reason=reason, function=function, keeps_types=True)


def _before_sums(site: Site) -> Site:
    (out,) = site.results
    return dataclasses.replace(
        site,
        operands=site.operands[:-1],
        values=site.values[:-1],
        results=(out.update(shape=(site.operands[0].shape[0], out.shape[1])),),
        params=site.params | {"indexed": None, "segments": None},
    )


def _followed_by_sums(site: Site) -> Choice:
    """The product writes every row, and `segment_sum` adds them in a fixed order."""
    request, product, size = site.request, _before_sums(site), site.params["segments"]

    def function(*operands: jax.Array) -> jax.Array:
        rows = ragged_p.bind(*operands[:-1], request=request, **product.params)
        sums = request_for_sums(request)
        return indexed.segment_sum(rows, operands[-1], indexing=BY_ROWS, size=size, request=sums)

    first = RAGGED.choose(product)
    reason = f"{first.reason}; segment_sum then adds the rows"
    return dataclasses.replace(first, reason=reason, function=function, keeps_types=True)


def request_for_sums(request: Request) -> Request:
    """The request for the `segment_sum` after a product, for which Pallas has no kernel."""
    implementation = "xla" if request.implementation == "pallas" else request.implementation
    interpret = request.interpret and implementation == "cuda"
    return Request(request.op, implementation, None, request.card, interpret)


RAGGED = define(Ragged())
