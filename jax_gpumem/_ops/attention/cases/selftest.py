"""The self-test's checks of attention."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm
from jax_gpumem._cases.selftest import Check, Comparisons, is_hopper
from jax_gpumem._ops.attention.cases.exact import Exact

_DTYPE = np.dtype(jnp.bfloat16)


def _causal(head_size: int, length: int = 600) -> Comparisons:
    """The last tile of queries, and that of keys, are partly empty."""
    is_seen = np.broadcast_to(np.tri(length, dtype=bool), (3, length, length))
    exact = Exact.draw(is_seen, 8, 2, head_size)
    attend = partial(gm.dot_product_attention, scale=1.0, is_causal=True)
    found, pull_back = jax.vjp(attend, *exact.inputs(_DTYPE))
    yield "dot_product_attention", found, exact.result()
    names = (f"the {x}' gradient" for x in ("queries", "keys", "values"))
    yield from zip(names, pull_back(exact.d_out.astype(_DTYPE)), exact.gradients(), strict=True)


def _decoding(keys: int = 4096) -> Comparisons:
    lengths = np.array([keys, 1, keys // 2 + 37], np.int32)
    exact = Exact.draw(np.arange(keys) < lengths[:, None, None], 8, 2, 128)
    query, *caches = exact.inputs(_DTYPE)
    found = gm.dot_product_attention(query, *caches, scale=1.0, key_value_seq_lengths=lengths)
    yield "dot_product_attention of one query", found, exact.result()
    key_pages, value_pages, table = exact.paged(_DTYPE, page_size=64)
    found = gm.paged_attention(query, key_pages, value_pages, lengths, table, scale=1.0)
    yield "paged_attention", found, exact.result()


RANK = 60
CHECKS = [
    *(Check("cuda", f"attention-{x}", partial(_causal, x), is_hopper) for x in (64, 128, 256)),
    Check("cuda", "attention-decoding", _decoding, is_hopper),
]
