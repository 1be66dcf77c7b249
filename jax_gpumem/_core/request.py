"""What the caller of an op asked for. It travels with the primitive, into gradients too."""

import dataclasses
from typing import Any, Self

import numpy as np

from jax_gpumem._card import Card
from jax_gpumem._errors import Obstacle, UnsupportedError
from jax_gpumem._options import Implementation, check_implementation, current_options

# A kernel's tiling or None, in a hashable type of its family's own.
Config = Any


@dataclasses.dataclass(frozen=True)
class Request:
    op: str
    implementation: Implementation | None
    config: Config
    card: Card | None
    """From `options(arch=...)`."""
    interpret: bool
    remark: str = ""
    """What `explain` says before the reason for the choice."""
    plain_dtype: np.dtype | None = None
    """Set by `accelerate`: the dtype that the op has in the caller's own program."""
    has_wide_sums: bool = False
    """Set by `accelerate`: a kernel may add to the product before it rounds it to that dtype."""

    @classmethod
    def of(cls, op: str, implementation: Implementation | None, config: Config = None) -> Self:
        """Checks an op's own arguments, and completes them from the options in force."""
        check_implementation(implementation)
        options = current_options()
        implementation = implementation or options.implementation
        interpret = options.interpret and implementation in ("cuda", "pallas")
        return cls(op, implementation, config, options.card, interpret)

    @property
    def is_from_accelerate(self) -> bool:
        return self.plain_dtype is not None

    def allow_fallback(self, obstacle: Obstacle) -> None:
        """Returns if XLA may run the op despite `obstacle`; raises if a kernel was named."""
        if self.implementation not in (None, "xla"):
            error = UnsupportedError(
                f'{self.op} cannot run with implementation="{self.implementation}": {obstacle}.'
                " Pass implementation=None to let jax_gpumem choose."
            )
            error._obstacle = obstacle
            raise error from None
