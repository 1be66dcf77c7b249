"""What sm_100a adds to TMA's loads: four rows at once, and a barrier that a pair shares."""

import numpy as np

from jax_gpumem._simulator import addresses
from jax_gpumem._simulator.faults import Fault
from jax_gpumem._simulator.instructions.tensor_copies import BARRIER_RULES, LOAD_MODES
from jax_gpumem._simulator.tensor_map import TensorMap
from jax_gpumem._simulator.warp import Warp


def _gather_rows(warp: Warp, map_: TensorMap, start: list[int], offsets: list[int]) -> np.ndarray:
    if map_.box[1:] != (1,):
        raise Fault(f"gather4 needs a tensor map of rank 2 whose box is one row, not {map_.box}")
    column, *rows = start
    return np.concatenate([map_.load(warp, (column, row)) for row in rows])


def _barrier_in_pair(barrier: int, destination: int, *, is_multicast: bool) -> int:
    """Of the destination's pair, the CTA that is even or odd as the barrier's own is."""
    rank, own = addresses.rank_at(destination), addresses.rank_at(barrier)
    if not is_multicast and rank // 2 != own // 2:
        raise Fault("a copy's mbarrier must be in the same pair of blocks as its destination")
    return addresses.in_cta(barrier, rank // 2 * 2 + own % 2)


LOAD_MODES["tile::gather4"] = _gather_rows
BARRIER_RULES["cta_group::2"] = _barrier_in_pair
