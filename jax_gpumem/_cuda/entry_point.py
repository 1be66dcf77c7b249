"""The `__global__` function that runs a class of ffi/kernels/, and its launch.

The source and the launch are made from one list of arguments, so they cannot disagree.
"""

import dataclasses
import string
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_gpumem._cuda import compiler
from jax_gpumem._cuda.launch import Bytes, Launch, Parameter, Pointer, uint32

_SOURCE = string.Template("""\
$includes
using namespace gpumem;
using namespace gpumem::kernels;

$definitions
extern "C" __global__ void __launch_bounds__($threads, $min_blocks) $name(
    $parameters) {
  Kernel::run($arguments);
}
""")


class Argument(NamedTuple):
    """One argument of `Kernel::run`, in C++."""

    expression: str
    parameters: dict[str, Parameter]
    """The entry point's parameters that it is made of, by their declarations."""


def parameter(type_: str, name: str, value: Parameter) -> Argument:
    return Argument(name, {f"{type_} {name}": value})


def pointer(element: str, name: str, buffer: int) -> Argument:
    return parameter(f"{element}*", name, Pointer(buffer))


def grid_constant(type_: str, name: str, value: Parameter) -> Argument:
    """A parameter whose address the kernel can take without copying it."""
    return parameter(f"const __grid_constant__ {type_}", name, value)


def u32(name: str, value: int) -> Argument:
    return parameter("u32", name, uint32(value))


def i32(name: str, value: int) -> Argument:
    return parameter("i32", name, Bytes(struct.pack("i", value)))


def u64(name: str, value: int) -> Argument:
    return parameter("u64", name, Bytes(struct.pack("Q", value)))


def braced(*fields: Argument) -> Argument:
    """A struct or an array."""
    parameters = {key: value for field in fields for key, value in field.parameters.items()}
    return Argument("{" + ", ".join(field.expression for field in fields) + "}", parameters)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EntryPoint:
    name: str
    headers: Sequence[str]
    definitions: str
    """C++ that defines the type `Kernel`."""
    arguments: Sequence[Argument]
    threads: int
    min_blocks: int
    """How many CTAs must fit on an SM. With 0, ptxas may spill to raise the occupancy."""

    def source(self) -> str:
        declarations = (", ".join(x.parameters) for x in self.arguments if x.parameters)
        return _SOURCE.substitute(
            vars(self),
            includes="".join(f'#include "{header}"\n' for header in sorted(set(self.headers))),
            parameters=",\n    ".join(declarations),
            arguments=", ".join(x.expression for x in self.arguments),
        )

    def launch(self, arch: str, **geometry: Any) -> Launch:
        """Compiles it. `geometry` is the `grid`, and any of the optional fields of `Launch`."""
        compiled = compiler.compile_cached(self.name, self.source(), arch)
        return Launch(
            cubin=compiled.cubin,
            compiled=compiled,
            kernel=self.name,
            parameters=tuple(value for x in self.arguments for value in x.parameters.values()),
            block=(self.threads, 1, 1),
            **geometry,
        )
