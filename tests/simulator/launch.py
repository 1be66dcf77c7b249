"""Runs a launch, one cluster after another."""

import functools
import itertools
import random
import re

import numpy as np

from jax_gpumem._cuda.launch import Bytes, Dimension, Im2colTensorMap, Pointer
from tests.simulator import copies, floats, im2col, ptx, tensor_cores  # noqa: F401 (they register instructions)
from tests.simulator.machine import (
    BUFFER_SHIFT,
    PARAMETER_STRIDE,
    POISON,
    RANK_SHIFT,
    SHARED_BASE,
    Cluster,
    Cta,
    Fault,
    Warp,
)

# So few that each cluster of a persistent kernel has several tiles.
RESIDENT_CLUSTERS = 2
_parse = functools.lru_cache(ptx.parse)


def simulate(text, launch, operands, results, seed=0):
    """Returns the arrays that `launch` writes, given its kernel's PTX."""
    arrays = [*map(np.array, operands)]
    for result in results:
        poison = np.full(result.size * result.dtype.itemsize, POISON, np.uint8)
        arrays.append(poison.view(result.dtype).reshape(result.shape))
    buffers = [array.reshape(-1).view(np.uint8) for array in arrays]
    parameters = [_value(parameter, arrays) for parameter in launch.parameters]
    (width, height, _), size, threads = launch.grid, launch.cluster[0], launch.block[0]
    if launch.persistent:
        width = min(width, RESIDENT_CLUSTERS * size)
    shared_symbols = re.findall(r"\.extern \.shared .* (\w+)\[\]", text)
    shuffler = random.Random(seed)

    for y, first in itertools.product(range(height), range(0, width, size)):
        cluster, warps = Cluster(buffers, parameters), []
        for rank in range(size):
            names = {
                f"{launch.kernel}_param_{i}": i * PARAMETER_STRIDE for i in range(len(parameters))
            }
            names |= {"%ctaid.x": first + rank, "%ctaid.y": y, "%cluster_ctarank": rank}
            names |= {"%nctaid.x": width, "%nctaid.y": height, "%ntid.x": threads}
            names |= {"%lanemask_eq": 0, "%lanemask_lt": 0}  # Only their AND is used.
            names |= dict.fromkeys(shared_symbols, (rank << RANK_SHIFT) + SHARED_BASE)
            cta = Cta(rank, np.full(launch.shared_bytes, POISON, np.uint8), names, threads // 32)
            cluster.ctas.append(cta)
            warps += [Warp(_parse(text), cluster, cta, i) for i in range(cta.live_warps)]
        with np.errstate(all="ignore"):
            _run(cluster, warps, shuffler)
    return arrays[len(operands) :]


def _value(parameter, arrays):
    if isinstance(parameter, Bytes):
        return int.from_bytes(parameter.value, "little")
    array = arrays[parameter.buffer]
    if isinstance(parameter, Dimension):
        return array.shape[parameter.axis]
    if isinstance(parameter, Pointer):
        return parameter.buffer + 1 << BUFFER_SHIFT
    if isinstance(parameter, Im2colTensorMap):
        im2col.check(parameter, array)
        return parameter, array
    row_bytes = array.shape[-1] * array.itemsize
    if row_bytes % 16 or max(parameter.box) > 256 or parameter.box[0] * array.itemsize != 128:
        raise Fault(f"{parameter} cannot describe an array of shape {array.shape}")
    return parameter, array


def _run(cluster, warps, shuffler):
    """A warp runs until it has to wait, so the others fall as far behind as they can."""
    while warps:
        shuffler.shuffle(warps)
        moved = False
        for warp in warps:
            while warp.step():
                moved = True
            if not warp.paths:
                copies.check_nothing_in_flight(warp)
                warp.cta.live_warps -= 1
        warps = [warp for warp in warps if warp.paths]
        if not moved and not cluster.in_flight:
            waits = (f"{warp} at {warp.program[min(warp.paths)].text}" for warp in warps)
            raise Fault("deadlock: " + "; ".join(waits))
        # A load lands only when nothing else can happen.
        for _ in range(0 if moved else len(cluster.in_flight) // 2 + 1):
            cluster.in_flight.pop(shuffler.randrange(len(cluster.in_flight)))()
    if cluster.in_flight:
        raise Fault("the cluster exited with a TMA load in flight")
