"""PTX's types, as NumPy's."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

_WIDTHS = 8, 16, 32, 64
INTEGERS: dict[str, np.dtype] = {
    **{f"{kind}{bits}": np.dtype(f"uint{bits}") for kind in "bu" for bits in _WIDTHS},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in _WIDTHS},
}
FLOATS: dict[str, np.dtype] = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "tf32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(jnp.bfloat16),
    "e4m3": np.dtype(jnp.float8_e4m3fn),
    "e5m2": np.dtype(jnp.float8_e5m2),
}
# Each of these is two elements in the bits of an unsigned integer.
PAIRS: dict[str, np.dtype] = {
    f"{name}x2": np.dtype(f"u{2 * (INTEGERS | FLOATS)[name].itemsize}")
    for name in ("f32", "f16", "bf16", "e4m3", "e5m2", "s16", "u16")
}
DTYPES: dict[str, np.dtype] = (
    INTEGERS | FLOATS | PAIRS | {"pred": np.dtype(bool), "b128": np.dtype("V16")}
)
# Memory and registers hold this until they are written. It is a NaN in every float type.
POISON = 0xFF


def element_of(type_: str) -> str:
    return type_.removesuffix("x2")


def bits_type(size: int) -> str:
    return f"b{8 * size}"


def unsigned(dtype: np.dtype) -> np.dtype:
    return DTYPES[bits_type(dtype.itemsize)]


@functools.cache
def opaque(size: int) -> np.dtype:
    """The type of an access of `size` bytes, which NumPy then moves in one piece."""
    return np.dtype(f"V{size}")


def register_dtype(type_: str) -> np.dtype:
    """Most instructions find their operands in this type, and so need no view of them."""
    return DTYPES[type_] if type_ in ("pred", "f32", "f64") else unsigned(DTYPES[type_])


def unpacked(values: np.ndarray, element: np.dtype) -> np.ndarray:
    """A row for each value, with the elements that it is made of."""
    return np.ascontiguousarray(values).view(element).reshape(len(values), -1)


def packed(columns: list[np.ndarray], whole: np.dtype) -> np.ndarray:
    """Joins each lane's elements, the first in the lowest bits."""
    if len(columns) == 1:
        return columns[0].view(whole)
    return np.array(columns).T.ravel().view(whole)


@functools.cache
def reinterpreter(have: np.dtype, want: np.dtype) -> Callable[[np.ndarray], np.ndarray]:
    """Keeps the bits. A narrower type takes the low ones, and a wider one extends any sign."""
    if have.itemsize == want.itemsize:
        return lambda values: values.view(want)
    source, target = have if have.kind == "i" else unsigned(have), unsigned(want)
    return lambda values: values.view(source).astype(target).view(want)
