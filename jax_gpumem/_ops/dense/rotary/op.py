"""The records of the ops that rotate or normalise heads, in place or in a product's epilogue."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from jax_gpumem._card import Card
from jax_gpumem._core.choice import Function
from jax_gpumem._core.define import define
from jax_gpumem._core.kernel_op import KernelOp, Plan, Task
from jax_gpumem._core.op import Op, Site
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import budget, cost, fused_planner, menu
from jax_gpumem._gemm.against_xla import why_it_keeps_up
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.product import describe_copies, to_stacks
from jax_gpumem._gemm.support import SIZE_LIMIT
from jax_gpumem._ops.dense.merged import MergedOp
from jax_gpumem._ops.dense.op import DENSE
from jax_gpumem._ops.dense.rotary.cuda import RotaryGemm, RotateKernel
from jax_gpumem._ops.dense.rotary.primitive import (
    in_xla,
    rotary_dot_p,
    rotate_p,
    separately,
    tangent_in_xla,
    tangent_p,
)
from jax_gpumem._ops.dense.rotary.rewrite import REWRITES
from jax_gpumem._ops.dense.rotary.rotation import Rotation
from jax_gpumem._options import Implementation

# In ping-pong, the other warpgroup's main loop hides the wait for the tables.
_CONFIGS = [x for x in menu.PING_PONG if x.tile_n == 128]


class _Rotate(KernelOp[Rotation]):
    primitive = rotate_p
    rewrites = REWRITES
    checked_steps = staticmethod(in_xla)

    def reference(self, *operands: jax.Array, **params: Any) -> list[jax.Array]:
        return in_xla(*operands, **params)

    def expansion_at(self, site: Site) -> Function | None:
        return self.reference_at(site) if site.target.partitioned else None

    def admit(self, site: Site, card: Card) -> None:
        """The kernel needs nothing that any card lacks."""

    def problem(self, site: Site, implementation: Implementation) -> Rotation:
        rotation: Rotation = site.params["rotation"]
        if implementation == "pallas":
            raise Obstacle("there is no Pallas kernel for a rotary embedding or a norm")
        if max(site.operands[0].size // rotation.columns, rotation.columns) >= SIZE_LIMIT:
            raise Obstacle("it has 2^31 tokens or features, or more")
        return rotation

    def plan(self, task: Task[Rotation]) -> Plan:
        site, _, rotation, card = task
        rows = site.operands[0].size // rotation.columns
        kernel = RotateKernel(rotation, rows, _types(site.operands[1:]), card)
        return Plan(kernel, lambda: "it changes the heads in place, at the speed of memory")


class _RotaryDot(MergedOp[Arrangement]):
    primitive = rotary_dot_p
    checked_steps = staticmethod(separately)

    def reference(self, *operands: jax.Array, **params: Any) -> list[jax.Array]:
        rotation: Rotation = params.pop("rotation")
        return rotation.apply(DENSE.reference(*operands[:2], **params), operands[2:])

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
        types = _types(site.operands[2:])
        gemm = RotaryGemm(problem, config, card, rotation=site.params["rotation"], tables=types)

        def function(lhs: jax.Array, rhs: jax.Array, *tables: jax.Array) -> list[jax.Array]:
            stacks = to_stacks(problem, site.params["contraction"], lhs, rhs)
            matrix, *kept = gemm.run(*stacks, *gemm.packed(tables))
            return [*gemm.rotation.cut(matrix), *kept]

        why = functools.partial(why_it_keeps_up, problem, config, card, True, problem.c.dtype)
        return Plan(function, why, config, describe_copies(problem))

    def shortlist(self, task: Task[Arrangement]) -> Iterable[GemmConfig]:
        return [budget.with_stages(x, task.card) for x in _CONFIGS]

    def neighbours(self, task: Task[Arrangement], best: GemmConfig) -> Iterable[GemmConfig]:
        return ()


class _Tangent(Op):
    """Only forward mode runs it."""

    primitive = tangent_p
    expansion = checked_steps = staticmethod(tangent_in_xla)


def _product(site: Site) -> Site:
    (lhs, rhs, *_), labels = site.operands, site.params["contraction"]
    sizes = labels.sizes(lhs.shape, rhs.shape)
    result = jax.core.ShapedArray(tuple(sizes[x] for x in labels.out), site.results[0].dtype)
    return dataclasses.replace(site, op=DENSE, operands=[lhs, rhs], results=[result])


def _types(arrays: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]


@functools.cache
def _table() -> cost.Table:
    return cost.Table(_CONFIGS)


define(_Rotate())
define(_RotaryDot())
define(_Tangent())
