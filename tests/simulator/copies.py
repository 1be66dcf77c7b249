"""Loads and stores, cp.async, and tensor copies."""

import numpy as np

from tests.simulator import im2col
from tests.simulator.arithmetic import TYPES, read, to_tf32
from tests.simulator.barriers import mbarrier_at
from tests.simulator.machine import PARAMETER_STRIDE, POISON, RANK_SHIFT, Fault, instruction


def _access(warp, opcode, place, registers):
    names = registers if isinstance(registers, tuple) else (registers,)
    dtype = np.dtype(f"u{TYPES[opcode[-1]].itemsize}")
    space = "global" if "global" in opcode else "shared"
    size = len(names) * dtype.itemsize
    return names, dtype, *warp.cluster.locate(space, warp.addresses(place), size)


@instruction("ld.param")
def _load_parameter(warp, opcode, result, place):
    number, offset = divmod(warp.scalar(place.base) + place.offset, PARAMETER_STRIDE)
    value = warp.cluster.parameters[number] >> 8 * offset
    warp[result] = np.full(32, value % 256 ** TYPES[opcode[-1]].itemsize, np.uint64)


@instruction("ld")
def _load(warp, opcode, registers, place):
    names, dtype, memory, indices = _access(warp, opcode, place, registers)
    values = np.zeros((32, len(names)), dtype)
    values[warp.active] = memory[indices].view(dtype)
    for name, column in zip(names, values.T, strict=True):
        warp[name] = column.view(f"i{dtype.itemsize}") if opcode[-1][0] == "s" else column


@instruction("st")
def _store(warp, opcode, place, registers):
    names, dtype, memory, indices = _access(warp, opcode, place, registers)
    values = np.stack([warp[name][warp.active] for name in names], axis=1)
    memory[indices] = values.astype(dtype).view(np.uint8)


@instruction("ldmatrix", convergent=True)
def _load_matrices(warp, opcode, registers, place):
    memory, indices = warp.cluster.locate("shared", warp.addresses(place), 16)
    matrices = memory[indices].view(np.uint16).reshape(4, 8, 8)
    for name, matrix in zip(registers, matrices, strict=True):
        warp[name] = (matrix.T if "trans" in opcode else matrix).flatten().view(np.uint32)


@instruction("stmatrix.sync.aligned.m8n8.x4.shared", convergent=True)
def _store_matrices(warp, opcode, place, registers):
    memory, indices = warp.cluster.locate("shared", warp.addresses(place), 16)
    words = np.stack([read(warp, name, "b32") for name in registers])
    memory[indices] = words.view(np.uint8).reshape(32, 16)


def defer(warp, kind, finish):
    """Leaves `finish` to the wait for this group of asynchronous operations."""
    warp.state[f"{kind} started"].append(finish)


def watch(warp, kind, memory, indices):
    """Reads shared memory now, and faults at the wait if it has changed since."""
    data = memory[indices]

    def check():
        if not np.array_equal(memory[indices], data):
            raise Fault(f"shared memory was overwritten while {kind} was reading it")

    defer(warp, kind, check)
    return data


def _kind(opcode):
    return "wgmma" if opcode[0] == "wgmma" else "a TMA store" if "bulk" in opcode else "cp.async"


@instruction("cp.async.commit_group", "cp.async.bulk.commit_group", "wgmma.commit_group")
def _commit(warp, opcode):
    kind = _kind(opcode)
    warp.state[f"{kind} committed"].append(warp.state.pop(f"{kind} started", []))


@instruction("cp.async.wait_group", "cp.async.bulk.wait_group", "wgmma.wait_group")
def _wait_for_groups(warp, opcode, pending):
    groups = warp.state[f"{_kind(opcode)} committed"]
    while len(groups) > pending:
        for finish in groups.pop(0):
            finish()


def check_nothing_in_flight(warp):
    for kind in ("wgmma", "a TMA store", "cp.async"):
        if warp.state[f"{kind} started"] or any(warp.state[f"{kind} committed"]):
            raise Fault(f"{warp} exited with {kind} in flight")


@instruction("cp.async.cg", "cp.async.ca")
def _async_copy(warp, opcode, destination, source, size, source_size, policy=None):
    shared, to = warp.cluster.locate("shared", warp.addresses(destination), size)
    data = np.zeros(to.shape, np.uint8)
    if (inside := warp[source_size][warp.active] != 0).any():
        memory, indices = warp.cluster.locate("global", warp.addresses(source)[inside], size)
        data[inside] = memory[indices]
    shared[to] = POISON
    defer(warp, "cp.async", lambda: shared.put(to, data))


@instruction("cp.async.mbarrier.arrive.noinc")
def _arrive_after_copies(warp, opcode, place):
    """It covers every copy that the warp has started, and they land together."""
    copies, addresses = warp.state.pop("cp.async started", []), warp.addresses(place).tolist()

    def land():
        for finish in copies:
            finish()
        for address in addresses:
            mbarrier_at(warp.cluster, address).update(arrivals=1)

    warp.cluster.in_flight.append(land)


def swizzled(addresses):
    return addresses ^ (addresses >> 3 & 0x70)


def _target(warp, place):
    """The tensor map, its array and the coordinates."""
    starts = [int(np.uint32(warp.scalar(x) % 2**32).view(np.int32)) for x in place.coords]
    return *warp.cluster.parameters[warp.scalar(place.base) // PARAMETER_STRIDE], starts


def _box(warp, place):
    """The tensor map, the part of its array that the box covers, and that part of the box."""
    tensor_map, array, starts = _target(warp, place)
    if min(starts) < 0 or starts[0] * array.itemsize % 16:
        raise Fault(f"a box starts at {starts}")
    spans = [slice(start, start + size) for start, size in zip(starts, tensor_map.box, strict=True)]
    part = array.transpose(tensor_map.axes[::-1])[tuple(spans[::-1])]
    return tensor_map, part, tuple(map(slice, part.shape))


def _shared_box(cluster, address, nbytes):
    if address % 1024:
        raise Fault("a swizzled box is misaligned")
    return cluster.locate("shared", swizzled(address + np.arange(0, nbytes, 16)), 16)


@instruction("cp.async.bulk.tensor")
def _tensor_copy(warp, opcode, *operands):
    if warp.active.sum() != 1:
        raise Fault("several lanes start the same tensor copy")
    (_store_box if opcode[5] == "global" else _load_box)(warp, opcode, *operands)


def _load_box(warp, opcode, destination, place, barrier, *mask_and_policy):
    cluster = warp.cluster
    if "im2col" in opcode:
        offsets, *mask_and_policy = mask_and_policy
        tensor_map, array, starts = _target(warp, place)
        box = im2col.load(tensor_map, array, starts, [warp.scalar(x) % 2**16 for x in offsets])
    else:
        tensor_map, part, inside = _box(warp, place)
        box = np.zeros(tensor_map.box[::-1], part.dtype)
        box[inside] = part
    if tensor_map.round_to_tf32:
        box = to_tf32(box, 0xFFF + (box.view(np.uint32) >> 13 & 1))
    own = warp.cta.rank
    mask = warp.scalar(mask_and_policy[0]) if "multicast::cluster" in opcode else 1 << own
    for rank in (rank for rank in range(16) if mask >> rank & 1):
        to, full = (
            warp.addresses(x).item() + (rank - own << RANK_SHIFT) for x in (destination, barrier)
        )
        shared, indices = _shared_box(cluster, to, box.nbytes)
        shared[indices] = POISON
        mbarrier_at(cluster, full)  # It could land at once.

        def land(shared=shared, indices=indices, full=full):
            shared.put(indices, box.view(np.uint8))
            mbarrier_at(cluster, full).update(bytes_due=-box.nbytes)

        cluster.in_flight.append(land)


def _store_box(warp, opcode, place, source, policy=None):
    tensor_map, part, inside = _box(warp, place)
    nbytes = np.prod(tensor_map.box) * part.itemsize
    shared, indices = _shared_box(warp.cluster, warp.addresses(source).item(), nbytes)
    box = watch(warp, "a TMA store", shared, indices).view(part.dtype)
    part[...] = box.reshape(tensor_map.box[::-1])[inside]
