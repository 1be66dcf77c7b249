"""The record of the op that `accelerate` makes of a norm."""

import math
from typing import Any

import jax
from jax.core import ShapedArray

from jax_gpumem._card import Card
from jax_gpumem._core.define import define
from jax_gpumem._core.kernel_op import KernelOp, Plan, Task
from jax_gpumem._core.op import Site, signature_of
from jax_gpumem._core.partition.factors import Factors, Label, in_order
from jax_gpumem._core.partition.shard import Shard
from jax_gpumem._core.request import Request
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm.support import SIZE_LIMIT
from jax_gpumem._ops.rows.cuda import RowKernel
from jax_gpumem._ops.rows.formula import Formula, Role
from jax_gpumem._ops.rows.primitive import plain_results, read_by_kernel, rows_p
from jax_gpumem._ops.rows.rewrite import REWRITES
from jax_gpumem._ops.rows.tiling import Tiling, for_latency, tiling_for
from jax_gpumem._options import Implementation


def _axes(like: ShapedArray, *_: ShapedArray, formula: Formula) -> Factors:
    """Rows stay whole. The shards are equal, lest padding reach the sums over the rows."""
    rows: list[Label] = [*range(like.ndim - 1)]
    operands, results = (
        [role.among([*rows, None]) for role in roles]
        for roles in (formula.operands, formula.results)
    )

    def local(shard: Shard, request: Request, *operands: jax.Array) -> list[jax.Array]:
        plain = formula(*operands)
        parts = enumerate(rows_p.bind(*operands, *plain, formula=formula, request=request))
        return [shard.total(x, i) if formula.results[i] is Role.PER_COLUMN else x for i, x in parts]

    return Factors(in_order(*operands), results, local, dict.fromkeys(rows, 1))


class StandIn[Problem](KernelOp[Problem]):
    """What the records of the primitives in primitive.py have in common."""

    def reference(self, *operands: jax.Array, request: Request, **params: Any) -> Any:
        return plain_results(operands, params["formula"])

    def signature(self, site: Site) -> str:
        return signature_of(read_by_kernel(site.operands, site.params["formula"]), site.results)

    def admit(self, site: Site, card: Card) -> None:
        """The kernel needs nothing that any card lacks."""


class _Rows(StandIn[Tiling]):
    primitive = rows_p
    axes = staticmethod(_axes)
    rewrites = REWRITES

    def problem(self, site: Site, implementation: Implementation) -> Tiling:
        if implementation == "pallas":
            raise Obstacle("there is no Pallas kernel for rows")
        *rows, columns = shape = site.operands[0].shape
        if not all(isinstance(size, int) for size in shape) or math.prod(rows) >= SIZE_LIMIT:
            raise Obstacle(f"the shape {shape} is symbolic, or has 2^31 rows or more")
        formula = site.params["formula"]
        dtypes = [x.dtype for x in read_by_kernel(site.operands, formula)]
        return for_latency(tiling_for(formula, dtypes, columns), formula, shape)

    def plan(self, task: Task[Tiling]) -> Plan:
        formula = task.site.params["formula"]
        types = read_by_kernel(task.site.operands, formula)
        kernel = RowKernel(formula, types, task.problem, task.card)
        return Plan(
            lambda *arguments: kernel(*read_by_kernel(arguments, formula)),
            lambda: "it reads each row once, where XLA reads it for its sums and then again",
        )

    def fingerprint(self, params: dict[str, Any], card: Card | None) -> object:
        formula = params["formula"]
        return formula.expression, formula.operands, formula.results


define(_Rows())
