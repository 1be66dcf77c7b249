"""Kernels that take plain buffers and a struct of sizes, with the structs of addressing.cuh."""

import dataclasses
import math
import re
import struct
from collections.abc import Sequence

import jax

from jax_gpumem._cuda.entry_point import Argument, EntryPoint, grid_constant
from jax_gpumem._cuda.launch import Bytes, Launch, Pointer
from jax_gpumem._options import current_options

MAX_VECTOR_BYTES = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class BufferKernel:
    """A class in ffi/kernels/ whose `run` takes its inputs, its outputs, and a `Shape`."""

    header: str
    type: str
    shape: Sequence[int]
    """The fields of `Shape`, which are all 64-bit."""
    blocks: int
    threads: int
    shared_bytes: int = 0
    min_blocks: int = 0
    """As in `EntryPoint`."""

    @property
    def name(self) -> str:
        """The kernel's name in profilers."""
        return "gpumem" + re.sub("[A-Z]", r"_\g<0>", self.type.partition("<")[0]).lower()

    def entry_point(self, buffers: Sequence[int]) -> EntryPoint:
        shape = struct.pack(f"{len(self.shape)}Q", *self.shape)
        pointers = (
            Argument(f"AnyPointer{{buffer{i}}}", {f"void* buffer{i}": Pointer(buffer)})
            for i, buffer in enumerate(buffers)
        )
        return EntryPoint(
            name=self.name,
            headers=["addressing.cuh", self.header],
            definitions=f"using Kernel = {self.type};\n"
            f"static_assert(Kernel::kThreads == {self.threads} &&"
            f" sizeof(Kernel::Shape) == {len(shape)},\n"
            '              "the host would launch this kernel with the wrong sizes");\n',
            arguments=[*pointers, grid_constant("Kernel::Shape", "shape", Bytes(shape))],
            threads=self.threads,
            min_blocks=self.min_blocks,
        )

    def __call__(self, *inputs: jax.Array, out: jax.Array | jax.ShapeDtypeStruct) -> jax.Array:
        """`out` is the shape of a new array, or an array to update."""
        like = jax.ShapeDtypeStruct(out.shape, out.dtype)
        if not isinstance(out, jax.Array):
            return self.write(*inputs, results=[like])[0]
        launch = self._launch([*range(len(inputs)), len(inputs) + 1])
        return launch([*inputs, out], [like], aliases={len(inputs): 0})[0]

    def write(self, *inputs: jax.Array, results: Sequence[jax.ShapeDtypeStruct]) -> list[jax.Array]:
        return self._launch(range(len(inputs) + len(results)))(inputs, results)

    def _launch(self, buffers: Sequence[int]) -> Launch:
        card = current_options().card
        assert card is not None, "the choice of implementation sets it"
        return self.entry_point(buffers).launch(
            card.arch, grid=(self.blocks, 1, 1), shared_bytes=self.shared_bytes
        )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def widest_vector(row_bytes: int) -> int:
    """The most bytes that one access can move in such rows. XLA aligns buffers to 16 or more."""
    return math.gcd(row_bytes, MAX_VECTOR_BYTES)


def divisor(value: int) -> tuple[int, ...]:
    """The fields of a `Divisor`."""
    # Rounding the reciprocal up errs by under 2^-63 of the number, too little to reach the next
    # multiple of `value`.
    shift = (value - 1).bit_length()
    return value, ceil_div(2 ** (63 + shift), value), shift


def strided(sizes: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The fields of a `Strided`."""
    return *(field for size in sizes for field in divisor(size)), *strides
