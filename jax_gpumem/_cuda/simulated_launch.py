"""Stages a launch as a call of the simulator, on the host. It does what the launcher would."""

import dataclasses
import functools
import math
import threading
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jax_gpumem._card import Card
from jax_gpumem._cuda.launch import (
    Bytes,
    Dimension,
    Im2colTensorMap,
    Launch,
    Parameter,
    Pointer,
    TiledTensorMap,
)
from jax_gpumem._host_call import call_on_host
from jax_gpumem._simulator import addresses, scheduler
from jax_gpumem._simulator.faults import Fault
from jax_gpumem._simulator.machine import Gpu
from jax_gpumem._simulator.regions import Region, poisoned
from jax_gpumem._simulator.tensor_map import TensorMap

# So few that each cluster of a persistent kernel has several tiles, even of a small result.
_RESIDENT_CLUSTERS = 2
_ELEMENT_TYPES = {
    **{"int32": "s32", "int64": "s64", "bfloat16": "bf16"},
    **{"float16": "f16", "float32": "f32", "float64": "f64"},
}
# Launches share their decoded programs, and Python would run only one at a time in any case.
_ONE_AT_A_TIME = threading.Lock()

type _Array = np.ndarray | jax.ShapeDtypeStruct


def stage(
    launch: Launch,
    card: Card,
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int],
) -> list[jax.Array]:
    if launch.persistent:
        width = min(launch.grid[0], _RESIDENT_CLUSTERS * launch.cluster[0])
        launch = dataclasses.replace(launch, grid=(width, *launch.grid[1:]))
    return call_on_host(functools.partial(_run, launch, card, results, aliases), results, operands)


def _run(
    launch: Launch,
    card: Card,
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int],
    *operands: np.ndarray,
) -> list[np.ndarray]:
    assert launch.compiled is not None, "only a launch that has its PTX can be simulated"
    arrays: list[_Array] = [*operands, *results]
    data = [*map(_to_bytes, operands), *(poisoned(_nbytes(x)) for x in results)]
    names = [*_names("input", operands), *_names("result", results)]
    buffers = [
        Region(name, "global", addresses.buffer_address(i), data[i]) for i, name in enumerate(names)
    ]
    for operand, result in aliases.items():
        buffers[operand] = buffers[len(operands) + result]
        buffers[operand].data[:] = data[operand]
    with _ONE_AT_A_TIME:
        program = scheduler.load(launch.compiled.ptx, launch.kernel)
        try:
            parameters = [_encode(x, arrays, buffers) for x in launch.parameters]
        except Fault as fault:
            raise program.error(str(fault)) from None
        geometry = {x: getattr(launch, x) for x in ("grid", "block", "cluster", "shared_bytes")}
        scheduler.run(Gpu(program, card, parameters=parameters, buffers=buffers, **geometry))
    return list(map(_from_bytes, data[len(operands) :], results))


def _names(kind: str, arrays: Sequence[_Array]) -> list[str]:
    return [f"{kind} {i} ({x.dtype}{list(x.shape)})" for i, x in enumerate(arrays)]


def _encode(parameter: Parameter, arrays: Sequence[_Array], buffers: Sequence[Region]) -> bytes:
    if isinstance(parameter, Bytes):
        return parameter.value
    array, address = arrays[parameter.buffer], buffers[parameter.buffer].start
    if isinstance(parameter, Pointer):
        return np.uint64(address).tobytes()
    if isinstance(parameter, Dimension):
        return np.uint32(array.shape[parameter.axis]).tobytes()
    return _tensor_map(parameter, array, address).encode()


def _tensor_map(recipe: TiledTensorMap | Im2colTensorMap, array: _Array, address: int) -> TensorMap:
    if isinstance(recipe, TiledTensorMap):
        box, corners = recipe.box, None
    else:
        box, corners = (recipe.channels, recipe.pixels), (recipe.lower_corner, recipe.upper_corner)
    size = array.dtype.itemsize
    type_ = _ELEMENT_TYPES.get(recipe.element_type or "", f"u{8 * size}")
    return TensorMap(
        address=address,
        type="tf32" if recipe.round_to_tf32 else type_,
        sizes=tuple(array.shape[axis] for axis in recipe.axes),
        strides=tuple(size * math.prod(array.shape[axis + 1 :]) for axis in recipe.axes[1:]),
        box=box,
        steps=recipe.steps or (1,) * len(recipe.axes),
        swizzle=recipe.swizzle_bytes,
        nan_fill=bool(recipe.nan_fill),
        corners=corners,
    )


def _nbytes(array: _Array) -> int:
    return -(-array.size * jax.dtypes.itemsize_bits(array.dtype) // 8)


def _to_bytes(array: np.ndarray) -> np.ndarray:
    """Read-only. XLA packs elements that are narrower than a byte, and NumPy does not."""
    data = array.ravel().view(np.uint8)
    if (bits := jax.dtypes.itemsize_bits(array.dtype)) < 8:
        spread = np.unpackbits(data[:, None], axis=1, count=bits, bitorder="little")
        data = np.packbits(spread, bitorder="little")
    data.flags.writeable = False
    return data


def _from_bytes(data: np.ndarray, like: jax.ShapeDtypeStruct) -> np.ndarray:
    if (bits := jax.dtypes.itemsize_bits(like.dtype)) < 8:
        spread = np.unpackbits(data, count=like.size * bits, bitorder="little")
        data = np.packbits(spread.reshape(-1, bits), axis=1, bitorder="little")
    return data.view(like.dtype).reshape(like.shape)
