"""Recognises masks that let a query see only the keys within some distance of it."""

import numpy as np


def band_of_array(mask: np.ndarray) -> tuple[int | None, int | None] | None:
    """The least and the greatest `j - i` that a mask of [..., T, S] allows, if that is all it says.

    A bound that excludes nothing is None.
    """
    queries, keys = mask.shape[-2:]
    first = mask.reshape(-1, queries, keys)[0]
    diagonals = np.concatenate([first[:0:-1, 0], first[0]])
    (allowed,) = diagonals.nonzero()
    if not allowed.size or allowed[-1] - allowed[0] >= allowed.size:
        return None
    if not (mask == np.lib.stride_tricks.sliding_window_view(diagonals, keys)[::-1]).all():
        return None
    least, greatest = (int(x) - (queries - 1) for x in (allowed[0], allowed[-1]))
    return None if diagonals[0] else least, None if diagonals[-1] else greatest
