"""Random cases of attention. Every weight is 1, 1/2 or 0, so each element is exact."""

import jax
import numpy as np

import jax_gpumem as gm
from jax_gpumem._ops.attention.cases.exact import Exact, most_keys
from tests.helpers import BF16, F16
from tests.soak.drawing import Case, Kind


def _heads(draw):
    """The numbers of heads and of key heads, and their size."""
    key_heads = draw.size(3)
    head_size = draw.pick(8, 40, 64, 64, 96, 128, 128, 136, 192, 256)
    return key_heads * draw.pick(1, 1, 2, 3, 8), key_heads, head_size


def attention(draw):
    """Half of them with the gradients."""
    heads, dtype, has_gradients = _heads(draw), draw.pick(BF16, F16), draw.pick(False, True)
    kind = draw.pick("none", "causal", "causal", "window", "lengths", "segments", "dense")
    is_heads_first = draw.pick(False, False, True)
    batch, keys = draw.size(3), draw.size(min(700, most_keys(heads[2])))
    queries = draw.size(keys if kind == "window" else 700)
    random = np.random.default_rng(draw.seed())
    i, j = np.arange(queries)[:, None], np.arange(keys)
    ends = random.integers(1, keys + 1, (batch, queries, 1), np.int32)
    starts = random.integers(0, ends)
    key_ids = np.sort(random.integers(0, 4, (batch, keys), np.int32))
    query_ids = np.take_along_axis(key_ids, np.sort(ends[..., 0] - 1), 1)
    left, run = draw.pick(0, 5, 127, 300), (starts <= j) & (j < ends)
    is_seen, known, arrays = {
        "none": (True, {}, {}),
        "causal": (j <= i, {"is_causal": True}, {}),
        "window": ((i - left <= j) & (j <= i + 3), {"local_window_size": (left, 3)}, {}),
        "lengths": (j < ends[:, :1], {}, {"key_value_seq_lengths": ends[:, 0, 0]}),
        "segments": (
            query_ids[..., None] == key_ids[:, None],
            {},
            {"segment_ids": (query_ids, key_ids)},
        ),
        "dense": (run, {}, {"mask": run[:, None]}),
    }[kind]
    exact = Exact.draw(np.broadcast_to(is_seen, run.shape), *heads, draw.seed())

    def stored(x):
        return x.swapaxes(1, 2) if is_heads_first else x

    def function(inputs, d_out, arrays):
        def attend(*inputs):
            return gm.dot_product_attention(*map(stored, inputs), scale=1.0, **known, **arrays)

        if not has_gradients:
            return attend(*inputs)
        out, pull_back = jax.vjp(attend, *inputs)
        return out, *map(stored, pull_back(d_out))

    def expected():
        gradients = exact.gradients() if has_gradients else []
        return [x.astype(dtype) for x in (exact.result(), *gradients)]

    arguments = [*map(stored, exact.inputs(dtype))], exact.d_out.astype(dtype), arrays
    description = f"attention, mask {kind} {known}, {has_gradients=}, {is_heads_first=}"
    return Case(description, function, arguments, expected)


def paged_attention(draw):
    heads, dtype, page_size = _heads(draw), draw.pick(BF16, F16), draw.pick(16, 32, 64, 128, 256)
    queries, batch = draw.pick(1, 1, 2, 5), draw.size(9)
    keys = page_size * draw.size(min(3000, most_keys(heads[2])) // page_size)
    lengths = np.random.default_rng(draw.seed()).integers(queries, keys + 1, batch, np.int32)
    ends = lengths[:, None, None] - np.arange(queries)[::-1, None]
    exact = Exact.draw(np.arange(keys) < ends, *heads, draw.seed())
    key_pages, value_pages, table = exact.paged(dtype, page_size)

    def function(*arrays):
        return gm.paged_attention(*arrays, scale=1.0)

    arguments = exact.query.astype(dtype), key_pages, value_pages, lengths, table
    return Case("paged_attention", function, arguments, lambda: [exact.result().astype(dtype)])


KINDS = [Kind(attention, share=4, rank=18), Kind(paged_attention, share=2, rank=19)]
