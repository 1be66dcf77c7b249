"""Describes one kernel launch and stages it as a custom call. See docs/internals/launcher.md."""

import dataclasses
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from jax_gpumem._card import HOPPER, Card
from jax_gpumem._cuda import launcher
from jax_gpumem._cuda.nvrtc import Compiled
from jax_gpumem._options import current_options
from jax_gpumem._recorder import Recorder

Dim3 = tuple[int, int, int]

# Parameters refer to buffers by number: the operands, then the results, then the workspace.


@dataclasses.dataclass(frozen=True)
class Bytes:
    """A value passed as it is."""

    kind: ClassVar[str] = "bytes"
    value: bytes


@dataclasses.dataclass(frozen=True)
class Pointer:
    kind: ClassVar[str] = "pointer"
    buffer: int


@dataclasses.dataclass(frozen=True)
class Dimension:
    """The size of a buffer's axis at launch, as a 32-bit integer."""

    kind: ClassVar[str] = "dimension"
    buffer: int
    axis: int


@dataclasses.dataclass(frozen=True)
class _TensorMap:
    """A TMA descriptor over a whole buffer, whose shape is read at launch."""

    buffer: int
    axes: tuple[int, ...]
    """The buffer's axes in the order of the kernel's coordinates; the last axis comes first."""
    _: dataclasses.KW_ONLY
    swizzle_bytes: int = 0
    l2_promotion_bytes: int = 0
    round_to_tf32: bool = False
    element_type: str | None = None
    """Only reductions and `nan_fill` need the type, since a copy just moves bits."""
    nan_fill: bool | None = None
    steps: tuple[int, ...] | None = None


@dataclasses.dataclass(frozen=True)
class TiledTensorMap(_TensorMap):
    kind: ClassVar[str] = "tensor_map"
    box: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Im2colTensorMap(_TensorMap):
    kind: ClassVar[str] = "im2col_map"
    lower_corner: tuple[int, ...]
    upper_corner: tuple[int, ...]
    channels: int
    pixels: int


Parameter = Bytes | Pointer | Dimension | TiledTensorMap | Im2colTensorMap


def uint32(value: int) -> Bytes:
    return Bytes(np.uint32(value).tobytes())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    cubin: bytes = dataclasses.field(repr=False)
    kernel: str
    parameters: tuple[Parameter, ...]
    grid: Dim3
    block: Dim3
    cluster: Dim3 = (1, 1, 1)
    shared_bytes: int = 0
    persistent: bool = False
    """Lets the launcher cut the grid's x to the clusters that the card can hold at once."""
    compiled: Compiled | None = dataclasses.field(default=None, repr=False, compare=False)
    """Where the cubin came from. Under `options(interpret=True)` its PTX has line information."""

    def attributes(self) -> dict[str, Any]:
        values = dict(vars(self))
        del values["parameters"], values["compiled"]
        values["cubin_crc32"] = zlib.crc32(self.cubin)
        values["parameter_count"] = len(self.parameters)
        for i, parameter in enumerate(self.parameters):
            fields = {"kind": parameter.kind, **vars(parameter)}
            values |= {f"p{i}_{name}": value for name, value in fields.items()}
        return {name: _encode(value) for name, value in values.items() if value is not None}

    def __call__(
        self,
        operands: Sequence[jax.Array],
        results: Sequence[jax.ShapeDtypeStruct],
        *,
        workspace_bytes: int = 0,
        aliases: Mapping[int, int] | None = None,
    ) -> list[jax.Array]:
        """Runs the kernel: on the card, or under `options(interpret=True)` in the simulator.

        Args:
          operands: the arrays that it reads.
          results: the arrays that it writes, in full.
          workspace_bytes: the size of one more buffer, uninitialised, which XLA can reuse after.
          aliases: for an operand's index, the index of the result that shares its memory.
        """
        LAUNCHES.add(self)
        workspace = [jax.ShapeDtypeStruct((workspace_bytes,), np.uint8)] if workspace_bytes else []
        outputs, aliases = [*results, *workspace], dict(aliases or {})
        if (options := current_options()).interpret:
            from jax_gpumem._cuda import simulated_launch  # Only its users pay for the import.

            card = options.card or Card(HOPPER)
            return simulated_launch.stage(self, card, operands, outputs, aliases)[: len(results)]
        call = jax.ffi.ffi_call(launcher.TARGET, outputs, input_output_aliases=aliases)
        written = call(*_kept_whole(operands, aliases.keys()), **self.attributes())
        return _kept_whole(written, aliases.values())[: len(results)]


def _kept_whole(arrays: Sequence[jax.Array], aliased: Collection[int]) -> list[jax.Array]:
    """Stops XLA from giving the kernel a slice of another array in place of these.

    It would then drop the alias, and the result would not start with the operand's values.
    """
    return [jax.lax.optimization_barrier(x) if i in aliased else x for i, x in enumerate(arrays)]


LAUNCHES = Recorder[Launch]()


def _encode(value: str | bytes | int | tuple[int, ...]) -> Any:
    if isinstance(value, str | bytes):
        return value
    return np.array(value, np.int64) if isinstance(value, tuple) else np.int64(value)
