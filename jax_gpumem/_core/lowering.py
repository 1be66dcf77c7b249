"""Turns the choice for a site into a lowering rule."""

from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.interpreters import mlir

from jax_gpumem._core.choice import Choice
from jax_gpumem._core.op import Site
from jax_gpumem._core.shardings import sharded_like


class Lowering(NamedTuple):
    site: Site
    """As `explain` shows it: with one device's shards, where those are known."""
    choice: Choice
    rule: mlir.LoweringRule


def whole(site: Site) -> Lowering:
    """For the arrays as they are, not split between devices."""
    choice = site.op.choose(site)
    if choice.implementation == "xla" or choice.keeps_types:
        rule = mlir.lower_fun(choice.function, site.op.primitive.multiple_results)
        return Lowering(site, choice, rule)

    def kernel(*operands: jax.Array) -> list[jax.Array]:
        results = jax.tree.leaves(choice.function(*operands))
        return list(map(sharded_like, results, site.results))

    def without_shardings(ctx: Any, *values: Any) -> Any:
        # A kernel takes whole arrays, or a shard_map's whole blocks.
        plain = [ShapedArray(aval.shape, aval.dtype) for aval in site.operands]
        return mlir.lower_fun(kernel)(ctx.replace(avals_in=plain), *values)

    return Lowering(site, choice, without_shardings)
