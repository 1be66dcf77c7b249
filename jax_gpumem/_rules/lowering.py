"""Lowers each of our primitives to the implementation that is chosen for it."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_gpumem._rules import jax_private
from jax_gpumem._rules.choice import Choice
from jax_gpumem._rules.request import Request
from jax_gpumem._rules.target import Target, target_of


@dataclasses.dataclass(frozen=True)
class Site:
    """One use of a primitive in the program being lowered."""

    request: Request
    target: Target
    operands: Sequence[ShapedArray]
    results: Sequence[ShapedArray]
    values: Sequence[ir.Value]
    """The operands in the module, which show what produced them."""
    params: dict[str, Any]
    """All but `request`."""

    def __str__(self) -> str:
        axes = [str(self.params["contraction"])] if "contraction" in self.params else []
        return " ".join([*axes, signature_of(self.operands, self.results)])


def signature_of(operands: Sequence[ShapedArray], results: Sequence[ShapedArray]) -> str:
    before, after = (
        [f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in avals]
        for avals in (operands, results)
    )
    return " ".join([*before, "->", *after])


# While set, it is told of each choice and supplies the rule that lowers in its place.
dry_run: contextvars.ContextVar[Callable[[Site, Choice], mlir.LoweringRule] | None] = (
    contextvars.ContextVar("dry_run", default=None)
)


class Decision(NamedTuple):
    site: Site
    """As `explain` shows it: with one device's shards, where those are known."""
    choice: Choice
    rule: mlir.LoweringRule


choosers: dict[Primitive, Callable[[Site], Choice]] = {}


def register(primitive: Primitive, choose: Callable[[Site], Choice]) -> None:
    """For a primitive that has a `request` among its parameters. `partition/` has its axes."""

    def rule(ctx: Any, *values: ir.Value, on_cuda: bool, request: Request, **params: Any) -> Any:
        target = target_of(ctx, on_cuda, request.card)
        site = Site(request, target, ctx.avals_in, ctx.avals_out, values, params)
        may_launch = request.interpret or (target.card and request.implementation != "xla")
        if target.partitioned and may_launch:
            from jax_gpumem._rules.partition import partitioned  # Late: it imports each primitive.

            decision = partitioned(primitive, site, ctx)
        else:
            decision = decide(primitive, site)
        if substitute := dry_run.get():
            return substitute(decision.site, decision.choice)(ctx, *values)
        return decision.rule(ctx, *values)

    choosers[primitive] = choose
    jax_private.run_eagerly_through_xla(primitive)
    jax_private.show_devices_to_lowering(primitive)
    jax_private.register_uncached_lowering(
        primitive,
        cuda=functools.partial(rule, on_cuda=True),
        default=functools.partial(rule, on_cuda=False),
    )


def decide(primitive: Primitive, site: Site) -> Decision:
    """For the arrays as they are, whole."""
    choice = choosers[primitive](site)
    if choice.implementation == "xla" or choice.keeps_types:
        return Decision(site, choice, mlir.lower_fun(choice.function, primitive.multiple_results))

    def kernel(*operands: jax.Array) -> list[jax.Array]:
        results = jax.tree.leaves(choice.function(*operands))
        return list(map(sharded_like, results, site.results))

    def rule(ctx: Any, *values: Any) -> Any:
        # A kernel takes whole arrays, or a shard_map's whole blocks, so shardings are dropped.
        whole = [ShapedArray(aval.shape, aval.dtype) for aval in site.operands]
        return mlir.lower_fun(kernel)(ctx.replace(avals_in=whole), *values)

    return Decision(site, choice, rule)


def sharded_like(array: jax.Array, aval: ShapedArray) -> jax.Array:
    return jax.sharding.reshard(array, aval.sharding) if aval.sharding.mesh.explicit_axes else array
