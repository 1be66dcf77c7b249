"""Matches a call's arguments and results to the kernel's parameters."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jax_gpumem._cuda.launch import Bytes, Parameter, Pointer
from jax_gpumem._ops.user_kernel.signature import ParameterType
from jax_gpumem._ops.user_kernel.tensor_map import Recipe


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array argument, or a result."""

    name: str
    dtype: np.dtype
    index: int
    """Its position among the operands, or among the results."""
    is_result: bool
    recipe: Recipe | None


@dataclasses.dataclass(frozen=True)
class Scalar:
    """A value that is fixed while tracing."""

    name: str
    value: bool | int | float | bytes = dataclasses.field(compare=False)
    exact: str
    """The repr is compared in place of the value, because 1 == 1.0 == True and 0.0 == -0.0."""

    @classmethod
    def of(cls, name: str, value: Any) -> Self | None:
        """Wraps a Python or NumPy scalar, and returns None for anything else."""
        if isinstance(value, np.void):
            value = value.tobytes()
        elif isinstance(value, np.generic):
            value = value.item()
        if not isinstance(value, bool | int | float | bytes):
            return None
        return cls(name, value, repr(value))


def in_parameter_order(
    kernel: str,
    types: Sequence[ParameterType],
    arguments: Sequence[Buffer | Scalar],
    results: Sequence[Buffer],
) -> list[Buffer | Scalar]:
    """Results go to the last parameters that can hold an array, and arguments to the rest."""
    holders = [i for i, type_ in enumerate(types) if type_.is_pointer or type_.is_tensor_map]
    if len(arguments) + len(results) != len(types) or len(holders) < len(results):
        raise TypeError(
            f"{_declaration(kernel, types)} has {len(types)} parameters, {len(holders)} of them"
            f" pointers or tensor maps, but the call has {len(arguments)} arguments and"
            f" {len(results)} results that are not aliases"
        )
    result_at = dict(zip(holders[len(holders) - len(results) :], results, strict=True))
    remaining = iter(arguments)
    return [result_at.get(i) or next(remaining) for i in range(len(types))]


def bind(
    kernel: str, types: Sequence[ParameterType], values: Sequence[Buffer | Scalar], arrays: int
) -> tuple[list[Parameter], list[np.ndarray]]:
    """The launch's parameters, and the operands to add for scalars that are taken by pointer.

    `values` are in the parameters' order, and `arrays` is the number of operands so far.
    """
    added = sum(isinstance(v, Scalar) and t.is_pointer for v, t in zip(values, types, strict=True))
    parameters: list[Parameter] = []
    constants: list[np.ndarray] = []
    for i, (value, type_) in enumerate(zip(values, types, strict=True)):
        try:
            if isinstance(value, Buffer):
                buffer = value.index + (arrays + added if value.is_result else 0)
                parameters.append(_buffer_parameter(value, type_, buffer))
            elif type_.is_pointer:
                parameters.append(Pointer(arrays + len(constants)))
                constants.append(np.frombuffer(_scalar_bytes(value, type_), np.uint8))
            else:
                parameters.append(Bytes(_scalar_bytes(value, type_)))
        except _Mismatch as mismatch:
            raise TypeError(
                f"{value.name} goes to parameter {i} of {_declaration(kernel, types)},"
                f" but {mismatch}"
            ) from None
    return parameters, constants


def check_grid_constants(
    kernel: str, types: Sequence[ParameterType], marked: Sequence[bool]
) -> None:
    """Without `__grid_constant__`, TMA is handed a copy of the map in local memory, and faults."""
    if len(marked) != len(types):  # The declaration could not be read.
        return
    for i, type_ in enumerate(types):
        if type_.is_tensor_map and not marked[i]:
            raise TypeError(
                f"parameter {i} of {kernel} is a tensor map, so it must be declared"
                " `const __grid_constant__`"
            )


def _declaration(kernel: str, types: Sequence[ParameterType]) -> str:
    return f"{kernel}({', '.join(map(str, types))})"


class _Mismatch(Exception):
    pass


def _buffer_parameter(buffer: Buffer, type_: ParameterType, number: int) -> Parameter:
    if buffer.recipe is not None:
        if not type_.is_tensor_map:
            raise _Mismatch("a TensorMap needs a `const __grid_constant__ gpumem::TensorMap`")
        return dataclasses.replace(buffer.recipe, buffer=number)
    if type_.is_tensor_map:
        raise _Mismatch("it is not a TensorMap")
    if not type_.is_pointer:
        raise _Mismatch(
            "it is an array or a traced value. Take it by pointer, or pass a Python or NumPy"
            " number that is static under jit"
        )
    if buffer.is_result and type_.is_const:
        raise _Mismatch("the kernel cannot write a result through a pointer to const")
    if not _can_point_at(type_, buffer.dtype):
        raise _Mismatch(f"its dtype is {buffer.dtype}. To reinterpret it, take a void pointer")
    return Pointer(number)


def _can_point_at(type_: ParameterType, dtype: np.dtype) -> bool:
    if type_.dtype is None:  # void, or a vector of elements
        return type_.size % dtype.itemsize == 0
    if type_.kind == "u":  # bits, or bytes
        return type_.size in (1, dtype.itemsize)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return type_.dtype == jnp.finfo(dtype).dtype
    return type_.dtype == dtype


def _scalar_bytes(scalar: Scalar, type_: ParameterType) -> bytes:
    value, dtype = scalar.value, type_.dtype
    if type_.is_tensor_map:
        raise _Mismatch("it is not a TensorMap")
    if type_.is_pointer and not type_.is_const:
        raise _Mismatch("a scalar can only be passed by value, or through a pointer to const")
    if isinstance(value, bytes):
        if len(value) != type_.size:
            raise _Mismatch(f"it has {len(value)} bytes")
        return value
    if dtype is None:
        raise _Mismatch("it is a number. Pass a struct as bytes, or as a NumPy structured scalar")
    if type_.kind in "biu":
        low, high = (0, 1) if type_.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if isinstance(value, float) or not low <= value <= high:
            raise _Mismatch(f"{value!r} is not an integer from {low} to {high}")
    elif float(jnp.finfo(dtype).max) < abs(value) < math.inf:
        raise _Mismatch(f"{value!r} is too large for it")
    return np.array(value if type_.kind in "biu" else float(value), dtype).tobytes()
