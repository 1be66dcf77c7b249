"""The simulator's im2col mode, on the loads that tests/library/run checks on the card."""

import numpy as np
import pytest

from jax_gpumem._ops.user_kernel.tensor_map import split
from tests.library.run.test_im2col import CONVOLUTIONS, loads_of
from tests.simulator import Fault, im2col


def loads(name):
    (rank, tensor_map, coords, offsets, _), tiles = loads_of(name)
    array, recipe = split(tensor_map)
    return recipe, np.asarray(array), coords[:, :rank], offsets[:, : rank - 2], tiles


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_it_loads_what_the_card_does(name):
    recipe, array, *each_load = loads(name)
    for coords, offsets, tile in zip(*each_load, strict=True):
        found = im2col.load(recipe, array, coords.tolist(), offsets.tolist())
        assert found.tobytes() == tile.tobytes()


def test_a_start_outside_the_corners_is_a_fault():
    recipe, array, *_ = loads("2-D")
    with pytest.raises(Fault, match="outside its corners"):
        im2col.load(recipe, array, [0, -2, 0, 0], [0, 0])
