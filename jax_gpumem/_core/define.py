"""Registers an op with JAX, and with our shared services."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_gpumem import _jax_private
from jax_gpumem._core import checkpoint, checks, lowering
from jax_gpumem._core.alignment import aligned
from jax_gpumem._core.kernel_op import KernelOp
from jax_gpumem._core.op import OPS, Op, Site
from jax_gpumem._core.partition.choice import partitioned
from jax_gpumem._core.request import Request
from jax_gpumem._core.target import target_of

# While set, it is told of each op and its lowering, and supplies the rule to use instead.
dry_run: contextvars.ContextVar[Callable[[Site, lowering.Lowering], mlir.LoweringRule] | None] = (
    contextvars.ContextVar("dry_run", default=None)
)


def define[O: Op](op: O) -> O:
    primitive = op.primitive
    OPS[primitive] = op
    if op.expansion or isinstance(op, KernelOp):
        primitive.def_abstract_eval(op.abstract_eval)
    primitive.def_impl(functools.partial(checks.run_eagerly, op))
    checks.register(op)
    if op.as_jax_op:
        _jax_private.save_under_remat3(primitive, checkpoint.checkpoint_policy, op.resume)
    if op.expansion:
        cuda = default = mlir.lower_fun(op.expansion, primitive.multiple_results)
    else:
        cuda, default = (functools.partial(_lower, op, on_cuda) for on_cuda in (True, False))
    _jax_private.show_devices_to_lowering(primitive)
    _jax_private.register_uncached_lowering(primitive, cuda=cuda, default=default)
    return op


def _lower(
    op: Op, on_cuda: bool, ctx: Any, /, *values: ir.Value, request: Request, **params: Any
) -> Any:
    target = target_of(ctx, on_cuda, request.card)
    site = Site(op, request, ctx.avals_in, ctx.avals_out, params, values, target)
    if expansion := op.expansion_at(site):
        return mlir.lower_fun(expansion, op.primitive.multiple_results)(ctx, *values)
    may_launch = request.interpret or (target.card and request.implementation != "xla")
    splits = target.partitioned and (may_launch or op.splits_without_a_kernel)
    lowered = partitioned(site, ctx) if splits else lowering.whole(site)
    if substitute := dry_run.get():
        return substitute(site, lowered)(ctx, *values)
    is_read_by_xla = lowered.choice.is_plain_xla or not on_cuda
    return lowered.rule(ctx, *(values if is_read_by_xla else map(aligned, values)))
