"""What a tile of a ragged product knows of its group."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_gpumem.pallas._tiling import Tile, Tiling


class Group(NamedTuple):
    """It takes the place of `Tile.batch`. Its fields are int32 scalars."""

    matrix: jax.Array
    """Its index among the weights, or among their gradients."""
    begin: jax.Array
    end: jax.Array
    """The group's rows run from `begin` up to `end`."""
    is_rest: jax.Array
    """1 for the rows after the last group, whose `matrix` only keeps their loads in bounds."""
    first_stage: jax.Array
    """The tile's place in the ring."""

    @staticmethod
    def of(tile: Tile) -> "Group":
        return Group(*tile.batch)


@dataclasses.dataclass(frozen=True)
class GroupTiling(Tiling):
    """Its tiles differ in depth, so that their count does not give their place in the ring."""

    def stage(self, tile: Tile, k_block: jax.Array | int) -> jax.Array:
        return lax.rem(Group.of(tile).first_stage + k_block, jnp.int32(self.stages))


def round_down(x: jax.Array, step: int) -> jax.Array:
    """The result is a product, so that Mosaic can see it to be a multiple of `step`."""
    return lax.div(x, jnp.int32(step)) * step


def ceil_div(x: jax.Array, step: int) -> jax.Array:
    return lax.div(x + (step - 1), jnp.int32(step))
