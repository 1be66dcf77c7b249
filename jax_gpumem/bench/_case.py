"""What every workload provides."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax

from jax_gpumem._options import Implementation
from jax_gpumem._timing import PEAK_BYTES_PER_SECOND, PEAK_FLOPS, input_sets

_MAX_SETS = 128

Inputs = tuple[jax.Array, ...]
Result = jax.Array | tuple[jax.Array, ...]


class NotApplicable(Exception):
    """This contender has no kernel for the case."""


class Case(abc.ABC):
    """Its `str` is its name, which `parse` in `_families.py` reads."""

    returned_whole: ClassVar[bool] = False
    """Set where XLA would otherwise turn the op into a change of layout."""

    @abc.abstractmethod
    def draw_inputs(self, key: jax.Array) -> Inputs: ...

    @abc.abstractmethod
    def ours(self, implementation: Implementation | None, *inputs: jax.Array) -> Result: ...

    def unfused(self, implementation: Implementation | None, *inputs: jax.Array) -> Result:
        """The same on our separate ops, which shows what fusing them gains."""
        raise NotApplicable

    @abc.abstractmethod
    def xla(self, *inputs: jax.Array) -> Result: ...

    def reference(self, *inputs: jax.Array) -> Result:
        """What every result is checked against. Its floating-point inputs are float64."""
        return self.xla(*inputs)

    def torch(self, *tensors: Any) -> Any:
        raise NotApplicable

    @property
    @abc.abstractmethod
    def input_bytes(self) -> int:
        """Those that are read."""

    @property
    @abc.abstractmethod
    def result_bytes(self) -> int: ...

    @property
    def flops(self) -> int:
        return 0

    @property
    def least_tolerance(self) -> float:
        """An error that is allowed even if XLA's is smaller."""
        return 0.0

    @property
    def bytes_moved(self) -> int:
        return self.input_bytes + self.result_bytes

    @property
    def compute_bound(self) -> bool:
        return self.flops / PEAK_FLOPS > self.bytes_moved / PEAK_BYTES_PER_SECOND

    @property
    def set_count(self) -> int:
        """On how many sets of inputs one dispatch runs it."""
        return min(input_sets(self.flops, self.input_bytes, self.result_bytes), _MAX_SETS)


def forward_and_backward(layer: Callable[..., jax.Array], inputs: Sequence[jax.Array]) -> Result:
    """The output and each gradient. The last input is the output's cotangent."""
    output, pull_back = jax.vjp(layer, *inputs[:-1])
    return output, *pull_back(inputs[-1])
