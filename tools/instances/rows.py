"""Instances of the row kernel: with several rows to a warp, and several warps to a row."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_gpumem._card import Card
from jax_gpumem._ops.rows.cases import norms
from jax_gpumem._ops.rows.cuda import RowKernel
from jax_gpumem._ops.rows.primitive import read_by_kernel, rows_p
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
    return [dataclasses.replace(x, name=f"{x.name}{i}").source() for i, x in enumerate(entries)]
