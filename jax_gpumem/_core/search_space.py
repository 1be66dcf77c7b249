"""What `autotune` needs to know of one use of an op, on one card."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import jax
from jax.core import ShapedArray

from jax_gpumem._core.request import Config
from jax_gpumem._options import Implementation


class SearchSpace(Protocol):
    @property
    def key(self) -> str:
        """Names it in tuning files."""

    @property
    def operands(self) -> Sequence[ShapedArray]: ...

    @property
    def result(self) -> ShapedArray: ...

    @property
    def flops(self) -> int: ...

    def shortlist(self) -> Iterable[Config]:
        """The configs to time first."""

    def neighbours(self, best: Config) -> Iterable[Config]:
        """Those to time beside the fastest of the shortlist."""

    def run(
        self, implementation: Implementation, config: Config, *operands: jax.Array
    ) -> jax.Array: ...

    def exact(self, *operands: jax.Array) -> jax.Array:
        """The result for operands of small integers, which every candidate must match."""
