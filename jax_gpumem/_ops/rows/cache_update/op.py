"""The record of the op that `accelerate` makes of a decoder's writes to its caches."""

import functools
from typing import Any

from jax_gpumem._card import Card
from jax_gpumem._core.choice import Function
from jax_gpumem._core.define import define
from jax_gpumem._core.kernel_op import Plan, Task
from jax_gpumem._core.op import Site
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.rows.cache_update.cuda import CacheUpdateKernel
from jax_gpumem._ops.rows.cache_update.formula import Formula
from jax_gpumem._ops.rows.cache_update.rewrite import REWRITES
from jax_gpumem._ops.rows.op import StandIn
from jax_gpumem._ops.rows.primitive import cache_update_p, read_by_kernel
from jax_gpumem._options import Implementation


class _CacheUpdate(StandIn[Formula]):
    primitive = cache_update_p
    rewrites = REWRITES

    def expansion_at(self, site: Site) -> Function | None:
        """Between devices, XLA splits the caller's own steps."""
        plain = functools.partial(self.reference, request=site.request, **site.params)
        return plain if site.target.partitioned else None

    def problem(self, site: Site, implementation: Implementation) -> Formula:
        if implementation == "pallas":
            raise Obstacle("there is no Pallas kernel for a cache's update")
        return site.params["formula"]

    def plan(self, task: Task[Formula]) -> Plan:
        formula, site = task.problem, task.site
        operands = read_by_kernel(site.operands, formula)
        kernel = CacheUpdateKernel(formula, operands, site.results, task.card)
        return Plan(
            lambda *arguments: kernel(*read_by_kernel(arguments, formula)),
            lambda: f"one launch writes {len(site.results)} arrays, where XLA has one for each",
        )

    def fingerprint(self, params: dict[str, Any], card: Card | None) -> object:
        return params["formula"].results


define(_CacheUpdate())
