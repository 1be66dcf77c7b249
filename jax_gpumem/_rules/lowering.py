"""Lowers the product primitive to the implementation that is chosen for it."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_gpumem._contraction import Contraction
from jax_gpumem._cuda import hopper_gemm
from jax_gpumem._cuda import product as cuda_product
from jax_gpumem._rules import jax_private
from jax_gpumem._rules.choice import Choice, choose
from jax_gpumem._rules.dot import dot_p, xla_dot
from jax_gpumem._rules.memory_order import memory_order
from jax_gpumem._rules.product import Product
from jax_gpumem._rules.request import Request
from jax_gpumem._rules.target import target_of

# While set, it is told of each choice and supplies the rule that lowers in its place.
dry_run: contextvars.ContextVar[Callable[[Request, Product, Choice], mlir.LoweringRule] | None] = (
    contextvars.ContextVar("dry_run", default=None)
)


def _lower(
    ctx: mlir.LoweringRuleContext,
    lhs: ir.Value,
    rhs: ir.Value,
    *,
    on_cuda: bool,
    request: Request,
    **params: Any,
) -> Any:
    contraction = params["contraction"]
    avals: Sequence[Any] = (*ctx.avals_in, *ctx.avals_out)
    product = Product(avals[0], avals[1], avals[2], contraction, params["precision"])
    stored = Contraction(
        memory_order(lhs, contraction.lhs), memory_order(rhs, contraction.rhs), contraction.out
    )
    choice = choose(request, product, stored, target_of(ctx, on_cuda, request.card))

    if substitute := dry_run.get():
        return substitute(request, product, choice)(ctx, lhs, rhs)
    if choice.implementation == "xla":
        return mlir.lower_fun(xla_dot, multiple_results=False)(ctx, lhs, rhs, **params)
    # The kernel takes whole arrays, or a shard_map's whole blocks, so their shardings are dropped.
    whole = [ShapedArray(aval.shape, aval.dtype) for aval in avals[:2]]
    cuda_dot = functools.partial(_cuda_dot, product, choice)
    return mlir.lower_fun(cuda_dot, multiple_results=False)(ctx.replace(avals_in=whole), lhs, rhs)


def _cuda_dot(product: Product, choice: Choice, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    if choice.problem is None or choice.config is None:
        out = jnp.zeros(product.out.shape, product.out.dtype)
    else:
        kernel = hopper_gemm.launch(choice.problem, choice.config)
        out = cuda_product.run(kernel, choice.problem, product.contraction, lhs, rhs)
    sharding = product.out.sharding
    return jax.sharding.reshard(out, sharding) if sharding.mesh.explicit_axes else out


jax_private.show_devices_to_lowering(dot_p)
jax_private.register_uncached_lowering(
    dot_p,
    cuda=functools.partial(_lower, on_cuda=True),
    default=functools.partial(_lower, on_cuda=False),
)
