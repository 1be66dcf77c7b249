"""The contract suite's ops that move data."""

from functools import partial

import jax
import jax.numpy as jnp

import jax_gpumem as gm
from tests.contract.op import SMOOTH, Op, both
from tests.helpers import F32, integers
from tests.movement.data import indices_around

TABLE, UPDATES = (integers((6, 4), F32, seed, bound=2) for seed in range(2))
PICKS = indices_around(6, (6,))
FOR_MOVES = (*SMOOTH, "hessian", "checkpoint in scan")
FOR_INDEXED = (*FOR_MOVES, "shard_map of the other inputs")
FOR_SCATTERS = (*FOR_INDEXED, "grad of the last input", "vmap of all inputs but one")
moves = partial(Op, replaces="gather|scatter")
OPS = [
    moves("copy", (TABLE,), gm.copy, jnp.copy, (*FOR_MOVES, "linear_transpose")),
    moves(
        "transpose",
        (TABLE.reshape(3, 2, 4),),
        *both(gm.transpose, jnp.transpose, (2, 0, 1)),
        (*FOR_MOVES, "linear_transpose"),
    ),
    moves("take", (TABLE, PICKS), *both(gm.take, jnp.take, 0, fill_value=5), FOR_INDEXED),
    moves(
        "take of columns",
        (TABLE, PICKS.reshape(2, 3)),
        *both(gm.take, jnp.take, 1, mode="wrap"),
        (*FOR_INDEXED, "linear_transpose"),
    ),
    moves(
        "segment_sum",
        (UPDATES, PICKS),
        *both(gm.segment_sum, jax.ops.segment_sum, 5),
        (*FOR_INDEXED, "linear_transpose"),
    ),
    moves(
        "scatter_reduce",
        (TABLE, PICKS, UPDATES),
        partial(gm.scatter_reduce, op="add"),
        lambda x, i, rows: x.at[i].add(rows),
        FOR_SCATTERS,
    ),
    moves(
        "scatter_reduce of maxima",
        (TABLE, PICKS % 6, UPDATES),
        partial(gm.scatter_reduce, op="max"),
        lambda x, i, rows: x.at[i].max(rows),
        FOR_SCATTERS,
        tolerance=1e-5,  # Three values that tie each get a third.
    ),
]
