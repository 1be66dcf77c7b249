"""The types of a kernel's parameters, as the compiler saw them (kernel_signature.cuh)."""

import dataclasses
import struct

import jax.numpy as jnp
import numpy as np

PRELUDE = '#include "kernel_signature.cuh"\n'
_MARKER = b"gpumem\1signature\2v1\0"
_COUNT, _PARAMETER = struct.Struct("<I"), struct.Struct("<ccxxI")


def probe(kernel: str) -> str:
    return (
        '#line 1 "<the name of the kernel>"\n'
        f"__device__ auto gpumem_kernel_signature = gpumem_signature::describe(&{kernel});\n"
    )


@dataclasses.dataclass(frozen=True)
class ParameterType:
    is_pointer: bool
    is_const: bool
    kind: str
    """Of the value or of what is pointed at: NumPy's letters, B for bfloat16, m for a tensor map
    and s for any other type."""
    size: int

    @property
    def is_tensor_map(self) -> bool:
        return self.kind == "m" and not self.is_pointer

    @property
    def dtype(self) -> np.dtype | None:
        if self.kind in "ms":
            return None
        return np.dtype(jnp.bfloat16 if self.kind == "B" else f"{self.kind}{self.size}")

    def __str__(self) -> str:
        if self.is_tensor_map:
            return "TensorMap"
        other = f"{self.size}-byte struct" if self.size else "void"
        name = other if self.dtype is None else self.dtype.name
        return f"{'const ' * self.is_const}{name}{'*' * self.is_pointer}"


def read(cubin: bytes) -> list[ParameterType]:
    start = cubin.index(_MARKER) + len(_MARKER)
    (count,) = _COUNT.unpack_from(cubin, start)
    records = cubin[start + _COUNT.size :][: count * _PARAMETER.size]
    return [
        ParameterType(passing != b"v", passing == b"c", kind.decode(), size)
        for passing, kind, size in _PARAMETER.iter_unpack(records)
    ]
