"""The record of the op that runs sibling products in one launch, or else one by one."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax

from jax_gpumem._core.define import define
from jax_gpumem._core.kernel_op import Plan, Task
from jax_gpumem._core.op import Site
from jax_gpumem._core.request import Request
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import budget, thin_planner
from jax_gpumem._gemm.against_xla import why_it_keeps_up
from jax_gpumem._gemm.arrangement import Arrangement, Run
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.cuda.siblings import SiblingGemm
from jax_gpumem._gemm.product import to_stacks
from jax_gpumem._ops.dense.merged import MergedOp
from jax_gpumem._ops.dense.op import DENSE
from jax_gpumem._ops.dense.siblings.primitive import separately, siblings_p
from jax_gpumem._ops.dense.siblings.rewrite import REWRITES
from jax_gpumem._options import Implementation

Problems = tuple[Arrangement, ...]


class _Siblings(MergedOp[Problems]):
    primitive = siblings_p
    rewrites = REWRITES
    checked_steps = staticmethod(separately)

    def reference(self, *operands: jax.Array, request: Request, **params: Any) -> list[jax.Array]:
        lhs, *weights = operands
        return [DENSE.reference(lhs, x, request=request, **params) for x in weights]

    def problem(self, site: Site, implementation: Implementation) -> Problems:
        if implementation == "pallas":
            raise Obstacle("the Pallas kernel makes one product")
        found = (DENSE.problem(_alone(site, i), implementation) for i in range(len(site.results)))
        problems = tuple(x.with_result_unpadded() for x in found if x is not None)
        if len(problems) < max(2, len(site.results)):
            raise Obstacle("there is only one product, or one is empty")
        if any(x.swapped or x.batch or x.a.copied or x.b.copied or x.c.copied for x in problems):
            raise Obstacle("a product is not of two matrices as they lie")
        if len({(x.a, x.is_k_major(x.b)) for x in problems}) > 1:
            raise Obstacle("the weights are stored in different orders")
        return problems

    def plan(self, task: Task[Problems]) -> Plan:
        site, _, (first, *others), card = task
        wide = _side_by_side(task.problem)
        config = site.request.config or thin_planner.choose_config(wide, card)
        config = budget.with_stages(budget.with_k_parts_cut(config, first), card)
        if not budget.is_split(config) or config.split_k > 1:
            raise Obstacle("only the split kernel, without split_k, makes several products")
        gemm = SiblingGemm(first, config, card, others=tuple(others))

        def function(lhs: jax.Array, *weights: jax.Array) -> list[jax.Array]:
            pairs = zip(task.problem, weights, strict=True)
            stacks = [to_stacks(x, site.params["contraction"], lhs, y) for x, y in pairs]
            results = gemm.run(stacks[0][0], *(b for _, b in stacks))
            return [x.reshape(y.shape) for x, y in zip(results, site.results, strict=True)]

        # As with an epilogue, XLA needs at least one launch more.
        why = functools.partial(why_it_keeps_up, wide, config, card, True, site.results[0].dtype)
        return Plan(function, why, config)

    def shortlist(self, task: Task[Problems]) -> Iterable[GemmConfig]:
        first = task.problem[0]
        others = (budget.with_k_parts_cut(x, first) for x in thin_planner.candidates(first.m.size))
        return [*dict.fromkeys([self.plan(task).config, *filter(budget.is_split, others)])]

    def neighbours(self, task: Task[Problems], best: GemmConfig) -> Iterable[GemmConfig]:
        return [dataclasses.replace(best, eviction_hint=not best.eviction_hint)]


def _alone(site: Site, number: int) -> Site:
    operands = [site.operands[0], site.operands[1 + number]]
    values = [site.values[0], site.values[1 + number]]
    results = [site.results[number]]
    return dataclasses.replace(site, op=DENSE, operands=operands, results=results, values=values)


def _side_by_side(problems: Problems) -> Arrangement:
    """To price the tiles as one product's."""
    first = problems[0]
    return dataclasses.replace(first, n=Run(first.n.labels, sum(x.n.size for x in problems)))


define(_Siblings())
