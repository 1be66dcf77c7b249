"""Ragged products in NumPy, one group at a time, and their fused forms in JAX."""

import jax
import jax.numpy as jnp
import numpy as np


def spans(sizes, rows):
    ends = np.minimum(np.cumsum(np.maximum(np.asarray(sizes, np.int64), 0)), rows)
    return [slice(begin, end) for begin, end in zip([0, *ends[:-1]], ends, strict=True)]


def forward_and_backward(x, w, g, sizes):
    """The product, and the gradients of `x` and `w` for its cotangent `g`."""
    dtype = x.dtype
    x, w, g = (np.asarray(array, np.float64) for array in (x, w, g))
    y, dx, dw = np.zeros(g.shape), np.zeros(x.shape), np.zeros(w.shape)
    for group, rows in enumerate(spans(sizes, len(x))):
        y[rows], dx[rows] = x[rows] @ w[group], g[rows] @ w[group].T
        dw[group] = x[rows].T @ g[rows]
    return tuple(array.astype(dtype) for array in (y, dx, dw))


def gathered(table, indices):
    inside = (indices >= 0) & (indices < len(table))
    return np.where(inside[:, None], table[np.where(inside, indices, 0)], np.zeros((), table.dtype))


def summed(rows, indices, size):
    inside = (indices >= 0) & (indices < size)
    sums = np.zeros((size, rows.shape[1]))
    np.add.at(sums, indices[inside], rows[inside].astype(np.float64))
    return sums.astype(rows.dtype)


def by_masks(x, w, sizes, lhs_indices=None):
    """In JAX. Unlike its own ragged product, this has derivatives of every order."""
    if lhs_indices is not None:
        x = jax.nn.one_hot(lhs_indices, len(x), dtype=x.dtype) @ x
    ends, rows = jnp.cumsum(sizes)[:, None], jnp.arange(len(x))
    masks = (ends - sizes[:, None] <= rows) & (rows < ends)
    return jnp.einsum("gr,rk,gkn->rn", masks, x, w, preferred_element_type=jnp.float32)


def fused_ragged_dot(x, w, sizes, epilogue, *operands, lhs_indices=None):
    results = epilogue(by_masks(x, w, sizes, lhs_indices), *operands)
    return jax.tree.map(lambda result: result.astype(x.dtype), results)


def gated_ragged_dot(x, w_gate, w_up, sizes, *, activation, lhs_indices=None):
    gate, up = (by_masks(x, w, sizes, lhs_indices) for w in (w_gate, w_up))
    return (activation(gate) * up).astype(x.dtype)


def summed_ragged_dot(x, w, sizes, segment_ids, num_segments):
    rows = by_masks(x, w, sizes).astype(x.dtype)
    return jax.nn.one_hot(segment_ids, num_segments, dtype=x.dtype).T @ rows
