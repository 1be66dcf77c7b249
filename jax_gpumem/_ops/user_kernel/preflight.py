"""Finds the faults in a call that the kernel's code shows, before they can reach the card."""

import collections
import re
import warnings
from collections.abc import Collection, Sequence

from jax_gpumem._ops.user_kernel import kernel_body, map_uses
from jax_gpumem._ops.user_kernel.binding import Buffer, Scalar
from jax_gpumem._ops.user_kernel.kernel_body import KernelBody
from jax_gpumem._ops.user_kernel.revision import Build
from jax_gpumem._ops.user_kernel.signature import ParameterType

_DYNAMIC_SHARED = re.compile(r"^\.extern \.shared .* ([\w$]+)\[\];", re.M)


def check_shared_memory(build: Build, shared_bytes: int) -> None:
    if shared_bytes:
        return
    text = kernel_body.text_of(build.compiled.ptx, build.compiled.symbol)
    used = [name for name in _DYNAMIC_SHARED.findall(build.compiled.ptx) if name in text]
    cure = 'Pass its size as shared_bytes: a number, or C++ like "sizeof(Shared)"'
    if any("gpumem_dynamic_shared" in name for name in used):
        raise ValueError(f"{build.name} calls external_memory, but shared_bytes is 0. {cure}")
    if used:  # An array of no elements is legal here.
        _warn(f"{build.name} uses an extern __shared__ array, but shared_bytes is 0. {cure}")


def check_arrays(
    build: Build,
    types: Sequence[ParameterType],
    values: Sequence[Buffer | Scalar],
    aliased: Collection[int],
) -> None:
    """`values` go to the parameters in order. `aliased` are the operands that become results."""
    buffers = {i: value for i, value in enumerate(values) if isinstance(value, Buffer)}
    maps = {i: buffer for i, buffer in buffers.items() if buffer.recipe}
    stored_to = _check_maps(build, maps) if maps else set()
    for i, buffer in buffers.items():
        if buffer.is_result or buffer.index in aliased:
            continue
        if i in stored_to:
            fault, cure = "is a TensorMap that the kernel stores to", "Make it a result"
        elif types[i].is_pointer and not types[i].is_const:
            fault, cure = f"goes to a writable {types[i]}", "Make the pointer const"
        else:
            continue
        _warn(
            f"{buffer.name} of {build.name} {fault}, but is not in aliases. A write would change"
            f" an array that JAX takes to be constant. {cure}, or list the argument in aliases"
        )


def _check_maps(build: Build, maps: dict[int, Buffer]) -> set[int]:
    """Returns the parameters that the kernel stores through."""
    body = KernelBody(build.marked_ptx, build.compiled.symbol)
    faults: dict[int, dict[bool, list[str | None]]] = {
        i: collections.defaultdict(list) for i in maps
    }
    stored_to = set()
    for place, register, use in map_uses.uses_in(body):
        origins = body.parameters_at(register)
        for i, buffer in maps.items():
            if i not in origins:
                continue
            assert buffer.recipe is not None
            if use.writes:
                stored_to.add(i)
            need = use.unmet_need(buffer.recipe, buffer.dtype)
            fault = need and (
                f"{buffer.name} is a TensorMap that {build.name} gives to {use.taker}, which needs"
                f" {need}"
            )
            if fault and len(origins) == 1 and body.is_sure_to_run(place):
                raise ValueError(fault)
            faults[i][use.tile is None].append(fault)
    # A use behind a condition may be for other maps, or this map may be a placeholder.
    for by_kind in faults.values():
        if hopeless := next((found for found in by_kind.values() if all(found)), None):
            _warn(f"{hopeless[0]}. The launch is right only if it never gets there")
    return stored_to


def _warn(message: str) -> None:
    warnings.warn(f"{message}.", stacklevel=2)
