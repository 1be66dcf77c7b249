"""What a random case is made of."""

import collections.abc
import dataclasses
import random

import numpy as np

import jax_gpumem as gm
from jax_gpumem._card import HOPPER, Card
from jax_gpumem._gemm import budget, config_rules
from tests.helpers import integers

# The sizes at which a tile, a box or a vector ends, and their neighbours.
_EDGES = [1, 2, 3, *(2**power + step for power in range(3, 10) for step in (-1, 0, 1))]


@dataclasses.dataclass(frozen=True)
class Case:
    description: str
    function: collections.abc.Callable
    arguments: tuple
    expected: collections.abc.Callable
    """Gives a list with an array for each of the function's results."""


@dataclasses.dataclass(frozen=True)
class Kind:
    """A way to draw cases. Each family must list its `KINDS` in a file of `families/`."""

    draw: collections.abc.Callable
    share: int
    """How often it comes up, relative to the others."""
    rank: int
    """Kinds take turns from the lowest rank up, which decides the case that a number names."""


class Draw:
    """`kernel` makes the choices that decide what is compiled, and `data` makes the rest."""

    def __init__(self, kernel_seed, data_seed, scale=1):
        self.kernel, self.data = random.Random(kernel_seed), random.Random(data_seed)
        self.scale = scale
        self.implementation = "cuda"

    def pick(self, *choices):
        return self.kernel.choice(choices)

    def allow_pallas(self, share=0.09):
        """A small share, because Pallas compiles again for each shape."""
        if self.kernel.random() < share:
            self.implementation = "pallas"

    def size(self, most, least=1):
        most = max(least, int(most * self.scale))
        edges = [x for x in _EDGES if least <= x <= most]
        if edges and self.data.random() < 0.3:
            return self.data.choice(edges)
        return self.data.randint(least, most)

    def row(self, most):
        """A size whose alignment, which kernels are compiled for, is the kernel's choice."""
        unit = self.pick(16, 16, 8, 8, 4, 2, 1)
        count = self.size(most // unit)
        return unit * (count if unit == 16 else count | 1)

    def seed(self):
        return self.data.getrandbits(32)

    def integers(self, shape, dtype, bound=3):
        return integers(shape, dtype, self.seed(), bound)

    def config(self, kinds, accepts=lambda config: True):
        """One of the kinds of `kind_of`. Most that an op would refuse are left out."""
        if self.implementation == "pallas":
            kinds, accepts = ("planned", "persistent", "persistent"), _suits_pallas
        kind = self.pick(*kinds)
        while kind != "planned":
            config = self._any_config(kind)
            try:
                config_rules.check(config, Card(HOPPER))
            except ValueError:
                continue
            if kind_of(config) == kind and accepts(config):
                return dataclasses.replace(config, band=self.data.choice((1, 2, 3, 8, 1000)))
        return None

    def _any_config(self, kind):
        pick, splits = self.pick, kind in ("split", "swapped", "mma_sync")
        return gm.GemmConfig(
            tile_m=pick(
                *config_rules.FINE_HEIGHTS if kind == "fine" else config_rules.TILE_HEIGHTS
            ),
            tile_n=pick(*config_rules.TILE_WIDTHS),
            cluster_m=pick(1, 1, 2, 4),
            cluster_n=pick(1, 1, 2, 4),
            cluster_k=pick(1, 1, 1, 2, 3, 4, 8) if splits else 1,
            split_k=pick(1, 1, 1, 2, 3, 7, 32) if splits else 1,
            stages=pick(None, None, 2, 3, 5),
            k_group_size=pick(1, 1, 1, 2, 4),
            ping_pong=kind == "ping_pong" or (kind == "fine" and pick(False, True)),
            direct_store=pick(False, True),
            eviction_hint=pick(False, False, True),
            mma_sync=kind == "mma_sync",
        )


def kind_of(config):
    if config.mma_sync:
        return "mma_sync"
    if budget.has_fine_height(config):
        return "fine"
    if budget.is_split(config):
        return "swapped" if budget.swaps_operands(config) else "split"
    return "ping_pong" if config.ping_pong else "persistent"


def _suits_pallas(config):
    extras = config.direct_store or config.eviction_hint or config.k_group_size > 1
    return config.tile_n in (64, 128, 192, 256) and not extras


def wide(*arrays):
    """In float32, where sums of small integers are exact."""
    return [np.asarray(array).astype(np.float32) for array in arrays]
