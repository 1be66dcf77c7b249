"""Running blocks take over the work of blocks that have not started."""

import numpy as np
import pytest

from tests.library.run.conftest import has_card_for
from tests.library.run.launching import KERNELS, expect


@pytest.mark.parametrize("by_axis", [False, True])
@pytest.mark.parametrize("multicast", [False, True])
def test_every_block_index_is_visited_once(check, multicast, by_axis):
    # A card takes over only blocks that it has no room for. The simulator needs no such crowd.
    grid = (32, 12, 5) if has_card_for("sm_100a") else (4, 3, 2)
    visits, any_taken = (
        expect(np.ones(shape, np.uint32), before=np.zeros(shape, np.uint32))
        for shape in (grid[::-1], 1)
    )
    check(
        KERNELS / "cluster_launch_control.cu",
        "visit_blocks",
        *(multicast, by_axis, visits, any_taken),
        grid=grid,
        block=32,
        cluster=2 if multicast else 1,
        # So that an SM holds one block, and most of the grid has to wait.
        shared_bytes=200 * 1024,
        arch="sm_100a",
    )
