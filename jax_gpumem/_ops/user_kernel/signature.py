"""The types of a kernel's parameters, as the compiler saw them (kernel_signature.cuh)."""

import dataclasses
import struct

import jax.numpy as jnp
import numpy as np

PRELUDE = "#include <kernel_signature.cuh>\n"
_MARKER = b"gpumem\1signature\2v1\0"
_HEAD, _PARAMETER = struct.Struct("<iI"), struct.Struct("<ccxxI")


def probe(kernel: str, shared_bytes: str) -> str:
    return (
        '#line 1 "<shared_bytes>"\n'
        f"constexpr int gpumem_shared_bytes{{{shared_bytes}}};\n"
        '#line 1 "<the name of the kernel>"\n'
        "__device__ auto gpumem_kernel_signature ="
        f" gpumem_signature::describe(&{kernel}, gpumem_shared_bytes);\n"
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


def read(cubin: bytes) -> tuple[list[ParameterType], int]:
    """The types of the kernel's parameters, and the value of the `shared_bytes` expression."""
    start = cubin.index(_MARKER) + len(_MARKER)
    shared_bytes, count = _HEAD.unpack_from(cubin, start)
    records = cubin[start + _HEAD.size :][: count * _PARAMETER.size]
    parameters = [
        ParameterType(passing != b"v", passing == b"c", kind.decode(), size)
        for passing, kind, size in _PARAMETER.iter_unpack(records)
    ]
    return parameters, shared_bytes
