"""What the self-test needs of a check. Small integers make every element exact.

A family's `cases/selftest.py` lists its `CHECKS`, and has a `RANK` that places them among the other
families'. The simplest come first, so that a report shows which feature is at fault.
"""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jax_gpumem._card import AMPERE, HOPPER, Card
from jax_gpumem._options import Implementation, options

Comparisons = Iterator[tuple[str, jax.Array, np.ndarray]]
"""For each result: what to call it, the result, and the values that it must have."""


class WrongValues(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Check:
    """Each runs in a process of its own. The command line calls it a family."""

    implementation: Implementation
    name: str
    comparisons: Callable[[], Comparisons]
    runs_on: Callable[[Card], bool] = lambda card: card.has_tma_gemm

    def run(self) -> None:
        with options(implementation=self.implementation):
            for label, found, expected in self.comparisons():
                if fault := difference(np.asarray(found), expected.astype(found.dtype)):
                    raise WrongValues(f"{label}: {fault}")


def is_hopper(card: Card) -> bool:
    return card.compute_capability == HOPPER


def is_ampere_or_later(card: Card) -> bool:
    return card.compute_capability >= AMPERE


def integers(shape: tuple[int, ...], dtype: str, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).integers(-3, 4, shape, np.int8).astype(jnp.dtype(dtype))


def difference(found: np.ndarray, expected: np.ndarray) -> str | None:
    """Says which elements differ, if any do."""
    wrong = np.argwhere(found != expected)
    if not len(wrong):
        return None
    first, last = (tuple(place.tolist()) for place in (wrong[0], wrong[-1]))
    return (
        f"{len(wrong)} of {found.size} elements are wrong, from {first} to {last}."
        f" The first is {found[first]}, and should be {expected[first]}."
    )
