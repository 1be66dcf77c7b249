"""Ragged products in NumPy, one group at a time."""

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
