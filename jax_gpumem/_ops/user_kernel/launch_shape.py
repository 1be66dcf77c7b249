"""A launch's grid, block, cluster and shared memory, and the hardware's rules for them."""

import dataclasses
import math
from typing import Self

from jax_gpumem._card import HOPPER, Card
from jax_gpumem._cuda.launch import Dim3
from jax_gpumem._ops.user_kernel.sizes import Sizes, check_range, whole, wholes

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_MAX_CLUSTER = 16


@dataclasses.dataclass(frozen=True)
class LaunchShape:
    grid: Dim3
    block: Dim3
    cluster: Dim3
    shared_bytes: int

    @classmethod
    def of(cls, grid: Sizes, block: Sizes, cluster: Sizes, shared_bytes: int) -> Self:
        """Checks the rules that hold on every card."""
        shape = cls(
            _dim3("grid", grid, 0, _MAX_GRID),
            _dim3("block", block, 1, _MAX_BLOCK),
            _dim3("cluster", cluster, 1, (_MAX_CLUSTER,) * 3),
            whole("shared_bytes", shared_bytes),
        )
        if math.prod(shape.block) > _MAX_THREADS:
            raise ValueError(f"a block has at most {_MAX_THREADS} threads; got {shape.block}")
        if math.prod(shape.cluster) > _MAX_CLUSTER:
            raise ValueError(f"a cluster has at most {_MAX_CLUSTER} blocks; got {shape.cluster}")
        if any(blocks % size for blocks, size in zip(shape.grid, shape.cluster, strict=True)):
            raise ValueError(
                f"the grid counts blocks, and must be a multiple of the cluster {shape.cluster};"
                f" got {shape.grid}"
            )
        return shape

    def check_for(self, card: Card) -> None:
        """The launcher checks the limits that also depend on registers and static memory."""
        if math.prod(self.cluster) > 1 and card.compute_capability < HOPPER:
            raise ValueError(f"clusters need sm_90 or later, and the card is {card.arch}")
        if self.shared_bytes < 0:
            raise ValueError(f"shared_bytes cannot be negative; got {self.shared_bytes}")
        if self.shared_bytes > card.shared_bytes:
            raise ValueError(
                f"a block on {card.arch} has at most {card.shared_bytes} bytes of shared memory;"
                f" got shared_bytes={self.shared_bytes}"
            )


def _dim3(name: str, sizes: Sizes, low: int, highs: Dim3) -> Dim3:
    given = wholes(name, sizes)
    if not 1 <= len(given) <= 3:
        raise ValueError(f"{name} has one to three sizes, in the order x, y, z; got {given}")
    x, y, z = (*given, 1, 1)[:3]
    for axis, size, high in zip("xyz", (x, y, z), highs, strict=True):
        check_range(f"{name}'s {axis}", [size], low, high)
    return x, y, z
