"""What the caller of an op asked for. It travels with the primitive, into gradients too."""

import dataclasses
from typing import Self

import numpy as np

from jax_gpumem._card import Card
from jax_gpumem._errors import Obstacle, UnsupportedError
from jax_gpumem._gemm import config_rules
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._options import Implementation, check_implementation, current_options


@dataclasses.dataclass(frozen=True)
class Request:
    op: str
    implementation: Implementation | None
    config: GemmConfig | None
    card: Card | None
    """From `options(arch=...)`."""
    interpret: bool
    remark: str = ""
    """What `explain` says before the reason for the choice."""
    plain_dtype: np.dtype | None = None
    """Set by `accelerate`: the dtype that the op has in the caller's own program."""

    @classmethod
    def of(
        cls, op: str, implementation: Implementation | None, config: GemmConfig | None = None
    ) -> Self:
        """Checks an op's own arguments, and completes them from the options in force."""
        check_implementation(implementation)
        options = current_options()
        if config is not None:
            config_rules.check(config, options.card or Card.present())
        implementation = implementation or options.implementation
        interpret = options.interpret and implementation == "pallas"
        return cls(op, implementation, config, options.card, interpret)

    def allow_fallback(self, obstacle: Obstacle) -> None:
        """Returns if XLA may run the op despite `obstacle`; raises if a kernel was named."""
        if self.implementation not in (None, "xla"):
            raise UnsupportedError(
                f'{self.op} cannot run with implementation="{self.implementation}": {obstacle}.'
                " Pass implementation=None to let jax_gpumem choose."
            ) from None
