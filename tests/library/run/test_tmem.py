"""Tensor memory: a matrix that is stored in one shape is loaded in another."""

import numpy as np
import pytest

from tests.library.run.launching import KERNELS, Written, expect, poison, random

BLOCKS = 2


def fragments(matrix, bits):
    """What each lane holds of each warp's 32 by 32 matrix, in the shape that is `bits` wide."""
    lane, value = np.indices((32, 32))
    half, register = np.divmod(value, 16)
    row, column = {
        32: (lane - 16 * half, value),
        64: (lane // 4 + 8 * (lane % 2), lane // 2 % 2 + 2 * register),
        128: (lane // 4 + 8 * (register % 2), lane % 4 + 4 * (register // 2)),
        256: (
            lane // 4 + 8 * (register // 2 % 2),
            2 * (lane % 4) + register % 2 + 8 * (register // 4),
        ),
    }[bits]
    held = matrix[:, row + 16 * half, column]
    assert np.array_equal(np.sort(held, axis=None), np.sort(matrix, axis=None))
    return held


@pytest.mark.parametrize(
    ("store_bits", "load_bits", "cta_group"),
    [
        (32, 32, 1),
        *((32, bits, 1) for bits in (64, 128, 256)),
        *((bits, 32, 1) for bits in (64, 128, 256)),
        (32, 256, 2),
    ],
)
def test_shapes(check, store_bits, load_bits, cta_group):
    matrix = random((BLOCKS * 4, 32, 32), np.uint32, seed=(store_bits, load_bits, cta_group))
    x, out = fragments(matrix, store_bits), expect(fragments(matrix, load_bits))
    check(
        KERNELS / "tmem.cu",
        "through_tmem",
        *(store_bits, load_bits, x, out),
        constants={"kCtaGroup": cta_group},
        grid=BLOCKS,
        block=256,
        cluster=cta_group,
        arch="sm_100a",
    )


@pytest.mark.parametrize("pack", [False, True])
def test_halves_share_a_column_unless_they_are_packed_on_the_way(launch, pack):
    x, before = random((128, 8), np.uint16), random((128, 8), np.uint32, seed=1)
    results = Written(poison(x.shape, np.uint16)), Written(poison(x.shape, np.uint32))
    halves, columns = launch(
        KERNELS / "tmem.cu",
        "halves_through_tmem",
        *(pack, x, before, *results),
        constants={"kCtaGroup": 1},
        arch="sm_100a",
    )
    np.testing.assert_array_equal(halves, x)
    if pack:
        np.testing.assert_array_equal(columns & 0xFFFF, x)
    else:
        np.testing.assert_array_equal(columns, np.hstack([x.view(np.uint32), before[:, 4:]]))
