"""TMA's copies of boxes, and edits to tensor maps."""

from collections.abc import Callable

import numpy as np

from jax_gpumem._simulator import memory, tensor_map
from jax_gpumem._simulator.decoding import Instruction, Run, instruction
from jax_gpumem._simulator.dtypes import opaque
from jax_gpumem._simulator.faults import Fault
from jax_gpumem._simulator.instructions.atomics import REDUCTIONS, update_for
from jax_gpumem._simulator.instructions.bulk_copies import (
    ON_MBARRIER,
    BulkGroups,
    barrier_beside,
    chunks_at,
    destinations,
    for_each_lane,
)
from jax_gpumem._simulator.instructions.hints import ignore_cache_hints, ignore_ordering
from jax_gpumem._simulator.instructions.mbarriers import mbarrier_at
from jax_gpumem._simulator.operands import Address
from jax_gpumem._simulator.regions import CHUNK
from jax_gpumem._simulator.shared_memory import SharedMemory
from jax_gpumem._simulator.tensor_map import TensorMap
from jax_gpumem._simulator.transfers import Transfer
from jax_gpumem._simulator.warp import Warp

_TILE_ALIGNMENT = 128

# By modifier: the tile to load, from the map, the coordinates and any im2col offsets.
LOAD_MODES: dict[str, Callable[[Warp, TensorMap, list[int], list[int]], np.ndarray]] = {
    "tile": lambda warp, map_, start, _: map_.load(warp, start),
    "im2col": lambda warp, map_, start, offsets: map_.load_im2col(warp, start, offsets),
}
# By modifier: which mbarrier a load signals, with the arguments of `barrier_beside`.
BARRIER_RULES: dict[str, Callable[..., int]] = {"cta_group::1": barrier_beside}


def _box(op: Instruction, place: Address) -> Callable[[Warp, int], tuple[TensorMap, list[int]]]:
    """Reads a lane's `[map, {coordinates}]`."""
    op.need("1d", "2d", "3d", "4d", "5d")
    address, coordinates = op.address(place, None), op.sources(place.coordinates, "s32")

    def read(warp: Warp, lane: int) -> tuple[TensorMap, list[int]]:
        at = int(address(warp)[lane])
        region, offset = memory.span(warp, None, at, tensor_map.SIZE, 1)
        if region.space in ("local", "shared"):
            raise Fault(f"a tensor map is in {region.name}; a parameter needs __grid_constant__")
        memory.span(warp, None, at, tensor_map.SIZE, tensor_map.ALIGNMENT)
        decoded = TensorMap.decode(region.data[offset : offset + tensor_map.SIZE].tobytes())
        return decoded, [int(x(warp)[lane]) for x in coordinates]

    return read


def _tile_at(
    warp: Warp, space: str | None, address: int, map_: TensorMap, size: int
) -> tuple[SharedMemory, np.ndarray]:
    shared, offset = memory.shared_span(warp, space, address, size, _TILE_ALIGNMENT)
    return shared, map_.chunks(offset, size)


@instruction("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def _tensor_copy(op: Instruction) -> Run:
    ignore_cache_hints(op)
    to_space, _ = op.space(), op.space()
    return for_each_lane(_store(op) if to_space == "global" else _load(op, to_space))


def _load(op: Instruction, space: str | None) -> Callable[[Warp, int], None]:
    op.need(ON_MBARRIER)
    mode = op.take(*LOAD_MODES) or "tile"
    barrier_for = BARRIER_RULES[op.take(*BARRIER_RULES) or "cta_group::1"]
    to, barrier = op.address(op.operands[0], space), op.address(op.operands[2], space)
    box = _box(op, op.operands[1])
    offsets = op.sources(op.operands[3], "u16") if mode == "im2col" else []
    read_mask = op.source(op.operands[-1], "u16") if op.has("multicast::cluster") else None

    def start(warp: Warp, lane: int) -> None:
        map_, coordinates = box(warp, lane)
        tile = LOAD_MODES[mode](warp, map_, coordinates, [int(x(warp)[lane]) for x in offsets])
        mask = int(read_mask(warp)[lane]) if read_mask else None
        for address in destinations(int(to(warp)[lane]), mask):
            transfer = Transfer(warp, "a TMA load")
            shared, rows = _tile_at(warp, space, address, map_, tile.nbytes)
            shared.start_write(transfer, rows, tile.ravel().view(opaque(CHUNK)))
            place = barrier_for(int(barrier(warp)[lane]), address, is_multicast=mask is not None)
            mbarrier_at(warp, "shared::cluster", place).credit(transfer, tile.nbytes)
            warp.gpu.in_flight.append(transfer)

    return start


def _store(op: Instruction) -> Callable[[Warp, int], None]:
    op.need("bulk_group")
    op.ignore("tile")
    reduction = op.need(*REDUCTIONS) if "reduce" in op.name else None
    box, source = _box(op, op.operands[0]), op.address(op.operands[1], "shared")

    def start(warp: Warp, lane: int) -> None:
        map_, coordinates = box(warp, lane)
        if min(coordinates) < 0:
            raise Fault(f"a TMA store is out of bounds: it starts at {coordinates}")
        region, part, inside = map_.overlap(warp, coordinates)
        region.check_writable()
        transfer, size = Transfer(warp, "a TMA store"), map_.tile_bytes
        shared, rows = _tile_at(warp, "shared", int(source(warp)[lane]), map_, size)
        tile = shared.start_read(transfer, rows, CHUNK).view(part.dtype).reshape(map_.tile_shape)
        update = update_for(reduction, map_.type, region) if reduction else None
        part[...] = update(part, tile[inside]) if update else tile[inside]
        warp.gpu.changes += 1
        warp.state(BulkGroups).add(transfer)

    return start


# By the name that `tensormap.replace` has for it: a field of the simulator's encoding.
_FIELDS = {
    "global_address": "address",
    "rank": "last_axis",
    "box_dim": "box",
    "global_dim": "sizes",
    "global_stride": "strides",
    "element_stride": "steps",
    "elemtype": "element",
    "swizzle_mode": "swizzle",
    "fill_mode": "nan_fill",
}


@instruction("tensormap.replace.tile")
def _replace_field(op: Instruction) -> Run:
    op.need("b1024")
    field, space, type_ = _FIELDS[op.need(*_FIELDS)], op.space(), op.type()
    place, *axis, value = op.operands
    address, read = op.address(place, space), op.source(value, type_)

    def replace(warp: Warp, lane: int) -> None:
        region, rows = chunks_at(warp, space, int(address(warp)[lane]), tensor_map.SIZE)
        chunks = region.read(warp, rows, CHUNK)
        chunks.view(tensor_map.RECORD)[field][0, *axis] = read(warp)[lane]
        region.write(warp, rows, chunks)

    return for_each_lane(replace)


@instruction("tensormap.cp_fenceproxy", aligned=True)
def _copy_map(op: Instruction) -> Run:
    ignore_ordering(op)
    op.ignore("tensormap::generic")
    spaces = op.space(), op.space()
    to, source = map(op.address, op.operands[:2], spaces)

    def run(warp: Warp) -> None:
        shared, rows = chunks_at(warp, spaces[1], int(source(warp)[0]), tensor_map.SIZE)
        region, its_rows = chunks_at(warp, spaces[0], int(to(warp)[0]), tensor_map.SIZE)
        region.write(warp, its_rows, shared.read(warp, rows, CHUNK))

    return run
