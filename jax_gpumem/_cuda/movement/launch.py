"""What the data-movement kernels share: an entry point, and the structs of addressing.cuh."""

import dataclasses
import math
import re
import string
import struct
from collections.abc import Sequence

import jax
import numpy as np

from jax_gpumem._cuda import compiler
from jax_gpumem._cuda.launch import Bytes, Launch, Pointer
from jax_gpumem._indexing import RowSizes
from jax_gpumem._options import current_options

MAX_VECTOR_BYTES = 16

_SOURCE = string.Template("""\
#include "$header"

using namespace gpumem;
using namespace gpumem::kernels;
using Kernel = $type;
static_assert(Kernel::kThreads == $threads && sizeof(Kernel::Shape) == $shape_bytes,
              "the host would launch this kernel with the wrong sizes");

extern "C" __global__ void __launch_bounds__(Kernel::kThreads, $min_blocks) $name(
    $parameters, const __grid_constant__ Kernel::Shape shape) {
  Kernel::run($arguments, shape);
}
""")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel:
    """A class in ffi/kernels/ whose `run` takes its inputs, its outputs, and a `Shape`."""

    header: str
    type: str
    shape: Sequence[int]
    """The fields of `Shape`, which are all 64-bit."""
    blocks: int
    threads: int
    shared_bytes: int = 0
    min_blocks: int = 0
    """On one SM. With 0, ptxas aims as high as it can, even if that takes a small spill."""

    @property
    def name(self) -> str:
        """What profilers show."""
        return "gpumem" + re.sub("[A-Z]", r"_\g<0>", self.type.partition("<")[0]).lower()

    def source(self, buffers: int) -> str:
        return _SOURCE.substitute(
            vars(self),
            name=self.name,
            shape_bytes=8 * len(self.shape),
            parameters=", ".join(f"void* buffer{i}" for i in range(buffers)),
            arguments=", ".join(f"AnyPointer{{buffer{i}}}" for i in range(buffers)),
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
        shape = Bytes(struct.pack(f"{len(self.shape)}Q", *self.shape))
        return Launch(
            cubin=compiler.cubin_for(self.name, self.source(len(buffers)), card.arch),
            kernel=self.name,
            parameters=(*map(Pointer, buffers), shape),
            grid=(self.blocks, 1, 1),
            block=(self.threads, 1, 1),
            shared_bytes=self.shared_bytes,
        )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def widest_vector(row_bytes: int) -> int:
    """In bytes. XLA aligns every buffer to at least 16."""
    return math.gcd(row_bytes, MAX_VECTOR_BYTES)


def unsigned(size: int) -> np.dtype:
    return np.dtype(f"u{size}")


def divisor(value: int) -> tuple[int, ...]:
    # Rounding the reciprocal up errs by under 2^-63 of the number, too little to reach the next
    # multiple of `value`.
    shift = (value - 1).bit_length()
    return value, ceil_div(2 ** (63 + shift), value), shift


def strided(sizes: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    return *(field for size in sizes for field in divisor(size)), *strides


def row_pairing(sizes: RowSizes, from_end: bool) -> tuple[int, ...]:
    return *divisor(sizes.outer), *divisor(sizes.picks), sizes.size, sizes.size if from_end else 0
