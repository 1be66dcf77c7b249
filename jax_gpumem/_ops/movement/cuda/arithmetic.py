"""How the kernels compute a reduction of some dtype."""

import dataclasses
from typing import Self

import jax.numpy as jnp
import numpy as np

from jax_gpumem._cuda.type_names import OWN_TYPE_NAMES
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.movement.indexing import BITWISE, ReduceOp

_HALVES = ("bfloat16", "float16")


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    op: ReduceOp
    element: np.dtype
    """What the array's bytes are read as."""

    @classmethod
    def of(cls, op: ReduceOp, dtype: np.dtype) -> Self:
        if dtype == np.bool_:
            return cls(op, np.dtype(np.uint8))
        if dtype.kind in "iu":
            # Only comparisons need the sign, and signed overflow is undefined in C++.
            return cls(op, dtype if op in ("min", "max") else np.dtype(f"u{dtype.itemsize}"))
        if dtype.kind == "c" and op == "add":
            return cls(op, jnp.finfo(dtype).dtype)
        if dtype.name in (*_HALVES, "float32", "float64") and op not in BITWISE:
            return cls(op, dtype)
        raise Obstacle(f'the kernels have no "{op}" for {dtype}')

    @property
    def accumulator(self) -> np.dtype:
        if self.element.name in _HALVES:
            return np.dtype(np.float32)
        return np.dtype(f"{self.element.kind}{max(self.element.itemsize, 4)}")

    @property
    def op_name(self) -> str:
        return f"ReduceOp::{self.op.upper()}"

    @property
    def element_name(self) -> str:
        return OWN_TYPE_NAMES[self.element.name]
