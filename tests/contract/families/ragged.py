"""The contract suite's ragged products."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_gpumem as gm
from tests.contract.op import FUSED, LINEAR, WITH_PALLAS, Op, both, signs, written
from tests.helpers import F32
from tests.ragged import reference as ragged

TOKENS, ROWS = 6, 20
SIZES = np.int32([7, 0, 11])
INDICES = np.int32([*np.arange(ROWS - 4) * 5 % TOKENS, -1, TOKENS, 0, 1])
WEIGHTS = 3, 8, 16
TRANSPOSED_WEIGHTS = lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), (0,), (0,))


def expert_layer(ops, x, w_gate, w_up, w_down, factor, sizes, indices):
    """Its second derivative reaches each form of ragged product, with each side indexed."""

    def activation(gate):
        return jax.nn.relu(gate) * factor[:, None]

    hidden = ops.gated_ragged_dot(
        x, w_gate, w_up, sizes, activation=activation, lhs_indices=indices
    )
    return ops.summed_ragged_dot(hidden, w_down, sizes, indices, TOKENS)


OPS = [
    Op(
        "ragged_dot",
        (*signs((ROWS, 8), WEIGHTS, dtype=F32), SIZES),
        gm.ragged_dot,
        ragged.by_masks,
        (*LINEAR, "vmap of grad"),
        WITH_PALLAS,
    ),
    Op(
        "ragged_dot_general",
        (*signs((ROWS, 16), WEIGHTS, dtype=F32), SIZES),
        partial(gm.ragged_dot_general, ragged_dot_dimension_numbers=TRANSPOSED_WEIGHTS),
        lambda x, w, sizes: ragged.by_masks(x, w.mT, sizes),
        LINEAR,
    ),
    Op(
        "summed_ragged_dot",
        (*signs((ROWS, 8), WEIGHTS, dtype=F32), SIZES, INDICES),
        *both(gm.summed_ragged_dot, ragged.summed_ragged_dot, TOKENS),
        LINEAR,
    ),
    Op(
        "fused_ragged_dot",
        (*signs((ROWS, 8), WEIGHTS, dtype=F32), SIZES),
        *both(gm.fused_ragged_dot, ragged.fused_ragged_dot, jnp.square),
        implementations=FUSED,
    ),
    Op(
        "gated_ragged_dot",
        (*signs((ROWS, 8), WEIGHTS, WEIGHTS, dtype=F32), SIZES),
        *both(gm.gated_ragged_dot, ragged.gated_ragged_dot, activation=jax.nn.relu),
        implementations=FUSED,
    ),
    Op(
        "an expert layer",
        (*signs((TOKENS, 8), WEIGHTS, WEIGHTS, (3, 16, 8), (ROWS,), dtype=F32), SIZES, INDICES),
        *written(expert_layer, ragged),
        ("jvp", "checkpoint", "second order", "vmap of the whole numbers", "shard_map"),
        (*FUSED, "pallas"),
    ),
]
