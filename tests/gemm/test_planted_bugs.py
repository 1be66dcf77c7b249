"""The simulator finds each kind of fault that it claims to."""

import jax
import pytest

from tests.gemm.test_values import CASES, check
from tests.simulator.in_jax import only_without_a_gpu

pytestmark = only_without_a_gpu

# By name: the header, a text in it, what replaces that, a case, and the finding.
BUGS = {
    "a stage is released while it is read": (
        ("wgmma_main_loop.cuh", "wgmma_wait_group<1>()", "wgmma_wait_group<2>()"),
        "layers of four",
        r"wgmma is still reading.*load_ab.cuh:\d+.*It was started.*wgmma_main_loop.cuh:\d+",
    ),
    "a CTA leaves while its sums are needed": (
        ("layer_sums.cuh", "else {\n      cluster_sync_relaxed();", "else {"),
        "eight layers",
        "has exited",
    ),
    "the turn never passes": (
        ("hopper_gemm.cuh", "--stages_left == 0", "stages_left-- == 0"),
        "ping-pong, groups of K",
        "deadlock",
    ),
    "the bytes of a box that is left out are expected": (
        ("clipped_loader.cuh", "if (is_sent(row, row % kSliceRows)) rows", "rows"),
        "panels outside",
        "deadlock",
    ),
    "a buffer is refilled while a neighbour's store reads it": (
        ("transposing_epilogue.cuh", "<kBuffers - 2>", "<kBuffers - 1>"),
        "a fine height",
        "still reading",
    ),
    "a copy is not waited for": (
        ("mma_sync_main_loop.cuh", "wait_group<Stages - 2>", "wait_group<Stages - 1>"),
        "mma.sync, one warp",
        r"a copy is still writing.*mma_sync.cuh:\d+.*started.*async_copy_loader.cuh:\d+",
    ),
    "rows past the edge are read": (
        ("async_copy_loader.cuh", "static_cast<i32>(mn) < mn_left_ && ", ""),
        "mma.sync, TF32",
        "out of bounds",
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("place", ["simulated"], indirect=True)
@pytest.mark.parametrize(("edit", "case", "finding"), BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_found(place, edit_header, edit, case, finding):
    edit_header(*edit)
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"(?s){finding}"):
        check(place, *CASES[case])
