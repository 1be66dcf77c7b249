"""Instances of the row kernel, with several rows to a warp and warps to a row; a cache's update."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

import jax_gpumem as gm
from jax_gpumem._card import Card
from jax_gpumem._cuda.entry_point import EntryPoint
from jax_gpumem._ops.rows.cache_update.cuda import CacheUpdateKernel
from jax_gpumem._ops.rows.cases import norms
from jax_gpumem._ops.rows.cases.selftest import remember
from jax_gpumem._ops.rows.cuda import RowKernel
from jax_gpumem._ops.rows.primitive import cache_update_p, read_by_kernel, rows_p
from jax_gpumem._ops.rows.tiling import Tiling


def sources(card: Card) -> list[str]:
    if card.has_tmem:
        return []
    x, scale = (jax.core.ShapedArray(shape, jnp.bfloat16) for shape in ((4, 512), (512,)))
    trace = jax.make_jaxpr(lambda *xs: norms.accelerated(norms.exact, *xs, implementation="cuda"))
    (step,) = (x for x in trace(x, x, scale).eqns if x.primitive is rows_p)
    formula = step.params["formula"]
    types: list[Any] = [x.aval for x in read_by_kernel(step.invars, formula)]
    tilings = Tiling(16, 4, 256), Tiling(64, 1, 256, holds_columns=True)
    entries = (RowKernel(formula, types, x, card).entry_point() for x in tilings)
    named = (dataclasses.replace(x, name=f"{x.name}{i}") for i, x in enumerate(entries))
    return [x.source() for x in (*named, _cache_update(card))]


def _cache_update(card: Card) -> EntryPoint:
    new, cache = (jax.core.ShapedArray((8, n, 8, 42), jnp.bfloat16) for n in (1, 512))
    trace = jax.make_jaxpr(gm.accelerate(remember))(new, cache, cache, jnp.int32(0))
    (step,) = (x for x in trace.eqns if x.primitive is cache_update_p)
    formula = step.params["formula"]
    operands: list[Any] = [x.aval for x in read_by_kernel(step.invars, formula)]
    results: list[Any] = [x.aval for x in step.outvars]
    return CacheUpdateKernel(formula, operands, results, card).entry_point()
