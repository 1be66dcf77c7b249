"""The tensor copies that Blackwell adds: gather4, and loads for CTA pairs."""

import numpy as np
import pytest

import jax_gpumem as gm
from tests.library.run.launching import KERNELS, L2_EVICTIONS, expect, padded, random
from tests.library.run.tiles import elements_at, swizzled

SOURCE = KERNELS / "blackwell_copy.cu"


@pytest.mark.parametrize(
    ("rows", "column", "swizzle", "eviction"),
    [
        ([17, 2, 2, 9, 0, 1, 2, 3], 4, 0, "EVICT_NORMAL"),
        ([0, 20, 19, 500, -(2**31), 2**31 - 1, 4, -1], 32, 0, "EVICT_FIRST"),
        ([5, 11, 3, 8, 7, 7, 19, 0], 8, 128, "EVICT_NORMAL"),
        # Copies that read nothing must still complete their bytes.
        ([-1, -1, -1, -1, 1, 2, 3, 4], 0, 128, "EVICT_NORMAL"),
        ([5, 11, 3, 8, 7, 7, 19, 0], 64, 128, "EVICT_NORMAL"),
    ],
)
def test_gather4(check, rows, column, swizzle, eviction):
    """There are two copies, so the second starts in the middle of the swizzle's pattern."""
    x, rows = random((20, 48), np.uint32), np.int32(rows)
    tile = swizzled(elements_at(x, np.ix_(rows, range(column, column + 32))), swizzle)
    arguments = gm.TensorMap(x, (1, 32), swizzle=swizzle), column, rows, tile.nbytes
    out = expect(padded(tile))
    check(SOURCE, "gather_rows", L2_EVICTIONS.index(eviction), *arguments, out, arch="sm_100a")


@pytest.mark.parametrize("multicast", [False, True])
@pytest.mark.parametrize("im2col", [False, True])
def test_both_loads_of_a_pair_are_credited_to_its_leader(check, im2col, multicast):
    x = random((4, 16, 8), np.uint32)
    if im2col:
        tensor_map = gm.TensorMap.im2col(x, pixels=16, channels=8, window=1)
    else:
        tensor_map = gm.TensorMap(x, (1, 16, 8))
    out = expect(np.stack([padded(x[rank % 2 if multicast else rank]) for rank in range(4)]))
    arguments = im2col, multicast, tensor_map, x[0].nbytes, out
    check(SOURCE, "load_for_pairs", *arguments, grid=4, cluster=4, arch="sm_100a")
