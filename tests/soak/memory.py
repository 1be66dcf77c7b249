"""How much memory this process holds."""

import ctypes
import gc
import os
import time
from pathlib import Path

import jax

HEAP, RESIDENT, POOL, CARD = "host heap", "host resident", "XLA's pool", "card, by the driver"


class _MallocInfo(ctypes.Structure):
    _fields_ = (
        *(("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t)),
        *(("between", ctypes.c_size_t * 2), ("allocated", ctypes.c_size_t)),
        ("after", ctypes.c_size_t * 2),
    )


def in_use():
    """Bytes, by kind. The driver's figure includes other processes on the card."""
    time.sleep(0.1)  # XLA frees a finished program's buffers on a thread of its own.
    used = {}
    if jax.default_backend() == "gpu":  # First, because it imports a module.
        used = {POOL: jax.devices()[0].memory_stats()["bytes_in_use"], CARD: _used_on_the_card()}
    gc.collect()
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallinfo2.restype = _MallocInfo
    heap, pages = libc.mallinfo2(), int(Path("/proc/self/statm").read_text().split()[1])
    resident = pages * os.sysconf("SC_PAGE_SIZE")
    return {HEAP: heap.allocated + heap.mapped, RESIDENT: resident, **used}


def _used_on_the_card():
    from cuda.bindings import driver

    def call(function, *arguments):
        status, *values = function(*arguments)
        assert status == driver.CUresult.CUDA_SUCCESS, f"{function.__name__} gave {status!r}"
        return values

    (device,) = call(driver.cuDeviceGet, 0)
    call(driver.cuCtxPushCurrent, *call(driver.cuDevicePrimaryCtxRetain, device))
    free, total = call(driver.cuMemGetInfo)
    call(driver.cuCtxPopCurrent)
    call(driver.cuDevicePrimaryCtxRelease, device)
    return total - free
