"""Sets of a warp's lanes. A mask is an int, since NumPy is slow to test small arrays."""

import functools

import numpy as np

WARP_SIZE = 32
ALL_LANES = 2**WARP_SIZE - 1
LANE_IDS = np.arange(WARP_SIZE, dtype=np.uint32)


@functools.lru_cache(4096)
def flags_of(mask: int) -> np.ndarray:
    return (mask >> LANE_IDS & 1).astype(bool)


@functools.lru_cache(4096)
def lanes_of(mask: int) -> np.ndarray:
    return np.flatnonzero(flags_of(mask))


def mask_of(flags: np.ndarray) -> int:
    return _mask_of_bytes(flags.tobytes())


@functools.lru_cache(4096)
def _mask_of_bytes(flags: bytes) -> int:
    return int.from_bytes(np.packbits(np.frombuffer(flags, bool), bitorder="little"), "little")


def first_lane(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


@functools.lru_cache(8192)
def in_every_lane(bits: int, dtype: np.dtype) -> np.ndarray:
    """A read-only array whose elements all have the low bits of `bits`."""
    element = (bits % 256**dtype.itemsize).to_bytes(dtype.itemsize, "little")
    return np.frombuffer(element * WARP_SIZE, dtype)
