"""Floating-point rounding: the processor's own for 32 and 64 bits, and ours for narrower types."""

import contextlib
import ctypes
import functools
import platform
from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np

from jax_gpumem._simulator.dtypes import FLOATS

MODES = "rn", "rz", "rm", "rp"
TO_WHOLE: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}
# The values of <fenv.h>, on the two processors that NVRTC runs on.
_FENV_MODES = {
    "x86_64": {"rn": 0, "rm": 0x400, "rp": 0x800, "rz": 0xC00},
    "aarch64": {"rn": 0, "rp": 0x400000, "rm": 0x800000, "rz": 0xC00000},
}
_DEFAULT_ENVIRONMENT = ctypes.c_void_p(-1)
_TF32_MANTISSA_BITS = 10


@functools.cache
def _libm() -> ctypes.CDLL:
    library = ctypes.CDLL("libm.so.6")
    library.fma.argtypes, library.fma.restype = [ctypes.c_double] * 3, ctypes.c_double
    return library


@contextlib.contextmanager
def ieee_arithmetic() -> Iterator[None]:
    """XLA's threads, which run the simulator, would take subnormal numbers for zeros."""
    saved = ctypes.create_string_buffer(64)
    _libm().fegetenv(saved)
    _libm().fesetenv(_DEFAULT_ENVIRONMENT)
    try:
        yield
    finally:
        _libm().fesetenv(saved)


def directed(function: Callable[..., np.ndarray], mode: str) -> Callable[..., np.ndarray]:
    """Makes a function's float32 and float64 arithmetic round in that direction."""
    if mode == "rn":
        return function
    set_mode, modes = _libm().fesetround, _FENV_MODES[platform.machine()]

    def rounded(*values: np.ndarray) -> np.ndarray:
        set_mode(modes[mode])
        result = function(*values)
        set_mode(modes["rn"])
        return result

    return rounded


def fma64(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return np.array(list(map(_libm().fma, a.tolist(), b.tolist(), c.tolist())))


def sum_to_odd(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A float64 sum that can be narrowed with no second error: its last bit is set if inexact."""
    total = a + b
    from_b = total - a
    error = (a - (total - from_b)) + (b - from_b)
    moves = (np.abs(error) > 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, error)), total)


@functools.cache
def largest(type_: str) -> float:
    if type_ == "tf32":
        return (2 - 2.0**-_TF32_MANTISSA_BITS) * 2.0**127
    return float(jnp.finfo(FLOATS[type_]).max)


def narrowing(type_: str, mode: str) -> Callable[[np.ndarray], np.ndarray]:
    """Rounds float64 to a narrower type."""
    dtype, to_whole, limit = FLOATS[type_], TO_WHOLE[mode], largest(type_)
    info = jnp.finfo(dtype)
    digits = 1 + (_TF32_MANTISSA_BITS if type_ == "tf32" else info.nmant)
    # Rounding towards zero stops at the largest number, short of infinity.
    low = -limit if mode in ("rz", "rp") else -np.inf
    high = limit if mode in ("rz", "rm") else np.inf

    def narrow(values: np.ndarray) -> np.ndarray:
        last_place = np.maximum(np.frexp(values)[1], info.minexp + 1) - digits
        rounded = np.ldexp(to_whole(np.ldexp(values, -last_place)), last_place)
        if mode not in ("rn", "rna"):
            rounded = np.where(np.isinf(values), values, rounded.clip(low, high))
        return rounded.astype(dtype)

    return narrow


def flushed(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Replaces what is subnormal in `dtype` by a zero of the same sign."""
    return values * (np.abs(values) >= _smallest_normal(dtype))


@functools.cache
def _smallest_normal(dtype: np.dtype) -> float:
    return float(jnp.finfo(dtype).smallest_normal)


def saturated(values: np.ndarray) -> np.ndarray:
    """Clamps to [0, 1], with 0 for NaN."""
    return np.where(values > 0, np.minimum(values, 1), 0).astype(values.dtype)


def rectified(values: np.ndarray) -> np.ndarray:
    return np.where(values <= 0, 0, values).astype(values.dtype)
