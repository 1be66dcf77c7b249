"""Instances of the ragged GEMMs."""

import dataclasses

import jax.numpy as jnp

from jax_gpumem import GemmConfig
from jax_gpumem._card import HOPPER, Card
from jax_gpumem._core.contraction import Side
from jax_gpumem._ops.ragged import cuda as ragged
from jax_gpumem._ops.ragged import planner as ragged_planner
from jax_gpumem._ops.ragged.forms import Form

_SORT_GROUPS = "template struct gpumem::kernels::SortGroups<64>;\n"


def sources(card: Card) -> list[str]:
    sizes, dtype = dict.fromkeys("grtkmn", 256), jnp.dtype(jnp.bfloat16)
    rows, depth = (
        ragged_planner.arrange(form, sizes, dtype, dtype, gathered=gathered)
        for form, gathered in ((Form.ROWS, Side.LHS), (Form.DEPTH, None))
    )
    gemms = [ragged.plan(x, GemmConfig(), card) for x in (rows, depth)]
    if card.compute_capability == HOPPER:
        # With these, each of the mma.sync kernel's loaders has an instance.
        wide = jnp.dtype(jnp.float32)
        masked = ragged_planner.arrange(Form.DEPTH, sizes, wide, wide)
        long = ragged_planner.arrange(Form.DEPTH, sizes | {"r": 2**20}, dtype, dtype)
        gemms.append(ragged.plan(long, GemmConfig(), card))
        chained = dataclasses.replace(rows, gathered=None, terms=2)
        config = GemmConfig(cluster_m=1, mma_sync=True)
        gemms += [ragged.plan(x, config, card) for x in (rows, masked, chained)]
    return [*(x.source() for x in gemms), _SORT_GROUPS]
