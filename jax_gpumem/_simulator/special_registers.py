"""The registers that say where a thread is, and what time it is."""

import functools
import math
from collections.abc import Callable

import numpy as np

from jax_gpumem._simulator.lanes import LANE_IDS, WARP_SIZE
from jax_gpumem._simulator.machine import Dim3
from jax_gpumem._simulator.warp import Warp

type _Value = Callable[[Warp], int | np.ndarray]

_OWN_BIT = np.uint32(1) << LANE_IDS
_LOWER_BITS = _OWN_BIT - np.uint32(1)


@functools.cache
def _thread_indices(block: Dim3, warp: int) -> tuple[np.ndarray, ...]:
    threads = LANE_IDS + np.uint32(warp * WARP_SIZE)
    return threads % block[0], threads // block[0] % block[1], threads // (block[0] * block[1])


def _in_clusters(warp: Warp, blocks: Dim3) -> Dim3:
    return tuple(x // size for x, size in zip(blocks, warp.gpu.cluster_shape, strict=True))


def _sm(warp: Warp) -> int:
    return int(np.ravel_multi_index(warp.cta.index, warp.gpu.grid, order="F")) % _sms(warp)


def _sms(warp: Warp) -> int:
    return warp.gpu.card.sm_count


def _now(warp: Warp) -> int:
    """A cycle takes a nanosecond. Time passes only when a warp looks at it, or all are waiting."""
    warp.gpu.nanoseconds += 32
    return warp.gpu.nanoseconds


def _component(vector: Callable[[Warp], tuple], axis: int) -> _Value:
    return lambda warp: vector(warp)[axis]


_VECTORS: dict[str, Callable[[Warp], tuple]] = {
    "%tid": lambda warp: _thread_indices(warp.gpu.block, warp.index),
    "%ntid": lambda warp: warp.gpu.block,
    "%ctaid": lambda warp: warp.cta.index,
    "%nctaid": lambda warp: warp.gpu.grid,
    "%cluster_ctaid": lambda warp: warp.cta.place,
    "%cluster_nctaid": lambda warp: warp.gpu.cluster_shape,
    "%clusterid": lambda warp: _in_clusters(warp, warp.cta.index),
    "%nclusterid": lambda warp: _in_clusters(warp, warp.gpu.grid),
}
CLOCKS: dict[str, _Value] = {
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), _now),
    **dict.fromkeys(("%clock_hi", "%globaltimer_hi"), lambda warp: _now(warp) >> 32),
}
SPECIAL_REGISTERS: dict[str, _Value] = {
    **{
        f"{name}.{letter}": _component(vector, axis)
        for name, vector in _VECTORS.items()
        for axis, letter in enumerate("xyz")
    },
    **CLOCKS,
    "WARP_SZ": lambda warp: WARP_SIZE,
    "%laneid": lambda warp: LANE_IDS,
    "%lanemask_eq": lambda warp: _OWN_BIT,
    "%lanemask_lt": lambda warp: _LOWER_BITS,
    "%lanemask_le": lambda warp: _LOWER_BITS | _OWN_BIT,
    "%lanemask_ge": lambda warp: ~_LOWER_BITS,
    "%lanemask_gt": lambda warp: ~(_LOWER_BITS | _OWN_BIT),
    "%warpid": lambda warp: warp.index,
    "%nwarpid": lambda warp: 64,
    "%smid": _sm,
    "%nsmid": _sms,
    "%cluster_ctarank": lambda warp: warp.cta.rank,
    "%cluster_nctarank": lambda warp: len(warp.cluster.ctas),
    "%is_explicit_cluster": lambda warp: int(math.prod(warp.gpu.cluster_shape) > 1),
    "%dynamic_smem_size": lambda warp: warp.gpu.dynamic_shared_bytes,
    "%total_smem_size": lambda warp: warp.gpu.shared_bytes,
    # These would point at the workspace of a cooperative launch, which the launcher never makes.
    **dict.fromkeys(("%envreg1", "%envreg2"), lambda warp: 0),
}
