"""The record of the op that rotates a projection's heads in its epilogue, or else after it."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax

from jax_gpumem._card import HOPPER, Card
from jax_gpumem._core.choice import Function
from jax_gpumem._core.define import define
from jax_gpumem._core.kernel_op import Plan, Task
from jax_gpumem._core.op import Site
from jax_gpumem._errors import Obstacle, UnsupportedError
from jax_gpumem._gemm import budget, cost, fused_planner, menu
from jax_gpumem._gemm.against_xla import why_it_keeps_up
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.op import GemmOp
from jax_gpumem._gemm.product import describe_copies, to_stacks
from jax_gpumem._ops.dense.op import DENSE
from jax_gpumem._ops.dense.rotary.cuda import RotaryGemm
from jax_gpumem._ops.dense.rotary.primitive import Rotation, in_steps, rotary_p
from jax_gpumem._ops.dense.rotary.rewrite import REWRITES
from jax_gpumem._options import Implementation

# In ping-pong, the other warpgroup's main loop hides the wait for the tables.
_CONFIGS = [x for x in menu.PING_PONG if x.tile_n == 128]


class _Rotary(GemmOp[Arrangement]):
    primitive = rotary_p
    rewrites = REWRITES
    as_jax_op = staticmethod(DENSE.as_jax_op)
    checked_steps = staticmethod(in_steps)

    def reference(self, *operands: jax.Array, **params: Any) -> list[jax.Array]:
        rotation: Rotation = params.pop("rotation")
        return [rotation.apply(DENSE.reference(*operands[:2], **params), operands[2:])]

    def check_while_tracing(self, site: Site) -> None:
        """Whatever keeps the rotation from the kernel leaves the product to its own choice."""

    def expansion_at(self, site: Site) -> Function | None:
        with contextlib.suppress(UnsupportedError):
            if not site.target.partitioned and self.choose(site).implementation == "cuda":
                return None
        return functools.partial(in_steps, request=site.request, **site.params)

    def signature(self, site: Site) -> str:
        return DENSE.signature(site)

    def admit(self, site: Site, card: Card) -> None:
        if card.compute_capability != HOPPER:
            raise Obstacle(f"the card is {card.arch}, and the kernel needs Hopper (sm_90a)")

    def problem(self, site: Site, implementation: Implementation) -> Arrangement:
        if implementation == "pallas":
            raise Obstacle("the Pallas kernel has no rotary epilogue")
        problem = DENSE.problem(_product(site), implementation)
        if problem is None or problem.swapped or problem.batch or problem.c.copied:
            raise Obstacle("the product's rows are not its tokens, as they lie")
        return problem

    def plan(self, task: Task[Arrangement]) -> Plan:
        site, _, problem, card = task
        table = _table()
        times, work = cost.predicted(problem, table, card), cost.Workload.of(problem)
        config = site.request.config or fused_planner.fastest(table, times, work)
        if dataclasses.replace(config, stages=None) not in _CONFIGS:
            raise Obstacle("only ping-pong tiles of 128 columns take a rotary epilogue")
        config = budget.with_stages(config, card)
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in site.operands[2:]]
        gemm = RotaryGemm(problem, config, card, rotation=site.params["rotation"], tables=types)

        def function(lhs: jax.Array, rhs: jax.Array, *tables: jax.Array) -> list[jax.Array]:
            stacks = to_stacks(problem, site.params["contraction"], lhs, rhs)
            return gemm.run(*stacks, *gemm.packed(tables))

        why = functools.partial(why_it_keeps_up, problem, config, card, True, problem.c.dtype)
        return Plan(function, why, config, describe_copies(problem))

    def shortlist(self, task: Task[Arrangement]) -> Iterable[GemmConfig]:
        return [budget.with_stages(x, task.card) for x in _CONFIGS]

    def neighbours(self, task: Task[Arrangement], best: GemmConfig) -> Iterable[GemmConfig]:
        return ()


def _product(site: Site) -> Site:
    (lhs, rhs, *_), labels, (matrix,) = site.operands, site.params["contraction"], site.results
    sizes = labels.sizes(lhs.shape, rhs.shape)
    result = jax.core.ShapedArray(tuple(sizes[x] for x in labels.out), matrix.dtype)
    return dataclasses.replace(site, op=DENSE, operands=[lhs, rhs], results=[result])


@functools.cache
def _table() -> cost.Table:
    return cost.Table(_CONFIGS)


define(_Rotary())
