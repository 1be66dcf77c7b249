"""The contract suite's attention. A softmax is not exact, so its rows have a tolerance."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm
from tests.contract.op import SMOOTH, Op, both, signs
from tests.helpers import BF16

# These leave products to XLA, even where a kernel is named.
_THROUGH_THE_REFERENCE = "jvp", "second order"
_ON_KERNELS = [x for x in SMOOTH if x not in _THROUGH_THE_REFERENCE]
_INPUTS = signs((2, 3, 2, 8), (2, 5, 1, 8), (2, 5, 1, 8))
_BIAS = signs((1, 2, 3, 5))


def _gathered(query, key_pages, value_pages, lengths, table):
    key, value = (
        jnp.moveaxis(x[:, table], 0, 3).reshape(len(table), -1, len(x), x.shape[-1])
        for x in (key_pages, value_pages)
    )
    out = jax.nn.dot_product_attention(query[:, None], key, value, key_value_seq_lengths=lengths)
    return out[:, 0]


def _attention():
    return both(gm.dot_product_attention, jax.nn.dot_product_attention, is_causal=True, scale=0.25)


OPS = [
    Op("dot_product_attention", _INPUTS, *_attention(), _ON_KERNELS, tolerance=0.04),
    Op(
        "dot_product_attention through its reference",
        tuple(x.astype(np.float32) for x in (*_INPUTS, *_BIAS)),
        *_attention(),
        (*_THROUGH_THE_REFERENCE, "vmap of grad", "grad of vmap", "second order under checkpoint"),
        implementations=("xla",),
        tolerance=1e-4,
    ),
    Op(
        "paged_attention",
        (
            *signs((2, 2, 8), (1, 3, 16, 8), (1, 3, 16, 8), dtype=BF16),
            np.int32([19, 7]),
            np.int32([[2, 0], [1, 2]]),
        ),
        gm.paged_attention,
        _gathered,
        ("jit", "vmap of each input", "vmap of the whole numbers", "shard_map", "export"),
        tolerance=0.04,
    ),
]
