"""Instances of the ragged GEMMs."""

import jax.numpy as jnp

from jax_gpumem import GemmConfig
from jax_gpumem._card import Card
from jax_gpumem._core.contraction import Side
from jax_gpumem._ops.ragged import cuda as ragged
from jax_gpumem._ops.ragged import planner as ragged_planner
from jax_gpumem._ops.ragged.forms import Form


def sources(card: Card) -> list[str]:
    sizes, dtype = dict.fromkeys("grtkmn", 256), jnp.dtype(jnp.bfloat16)
    problems = (
        ragged_planner.arrange(form, sizes, dtype, dtype, gathered=gathered)
        for form, gathered in ((Form.ROWS, Side.LHS), (Form.DEPTH, None))
    )
    return [ragged.plan(x, GemmConfig(), card).source() for x in problems]
