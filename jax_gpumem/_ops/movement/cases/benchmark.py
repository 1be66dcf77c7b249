"""The benchmark's rows that move data."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_gpumem as gm
from jax_gpumem._cases.benchmark import BF16, Case, Inputs, OneOp, Result, Table, size
from jax_gpumem._options import Implementation
from jax_gpumem._timing import normal

_DEFAULT_DTYPE = "bfloat16"
_DTYPE = r"(?:(?P<dtype>bfloat16|float16|float32|int8|int16|int32) )?"
_SPREAD = "((?P<spread>sorted|equal) )?"


def _name(*words: object) -> str:
    return " ".join(str(word) for word in words if word not in (_DEFAULT_DTYPE, "uniform"))


@dataclasses.dataclass(frozen=True)
class Copy(OneOp):
    mebibytes: int

    ops = gm.copy, jnp.copy
    usage, pattern = "copy N MiB", f"copy {size('mebibytes')} ?mib"
    returned_whole = True

    def __str__(self) -> str:
        return f"copy {self.mebibytes} MiB"

    def draw_inputs(self, key: jax.Array) -> Inputs:
        return (normal(key, (self.mebibytes * 2**20 // BF16.itemsize,), _DEFAULT_DTYPE),)

    def torch(self, *tensors: Any) -> Any:
        return tensors[0].clone()


@dataclasses.dataclass(frozen=True)
class Transpose(OneOp):
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    dtype: str = _DEFAULT_DTYPE

    ops = gm.transpose, jnp.transpose
    usage = "transpose [DTYPE] (SHAPE) (AXES)"
    pattern = (
        f"transpose {_DTYPE}" + r"\((?P<shape>[1-9]\d*(, ?[1-9]\d*)+)\) ?\((?P<axes>\d+(, ?\d+)+)\)"
    )
    returned_whole = True

    def mistake(self) -> str | None:
        is_permutation = sorted(self.axes) == list(range(len(self.shape)))
        return None if is_permutation else "does not list each of its shape's axes once"

    def __str__(self) -> str:
        return _name("transpose", self.dtype, self.shape, self.axes)

    def draw_inputs(self, key: jax.Array) -> Inputs:
        return (normal(key, self.shape, self.dtype),)

    def through(self, op: Callable[..., Any], *inputs: Any) -> Result:
        return op(*inputs, self.axes)

    def torch(self, *tensors: Any) -> Any:
        return tensors[0].permute(self.axes).contiguous()


@dataclasses.dataclass(frozen=True)
class _Indexed(Case):
    """`picks` rows, and as many indices into a table of `size` rows."""

    picks: int
    size: int
    width: int
    dtype: str = _DEFAULT_DTYPE
    spread: str = "uniform"

    @property
    def input_bytes(self) -> int:
        return self.picks * self.width * jnp.dtype(self.dtype).itemsize

    def _draw(self, key: jax.Array, rows: int) -> Inputs:
        values_key, indices_key = jax.random.split(key)
        indices = jax.random.randint(indices_key, (self.picks,), 0, self.size, jnp.int32)
        if self.spread != "uniform":
            indices = indices.sort() if self.spread == "sorted" else indices.at[:].set(indices[0])
        return normal(values_key, (rows, self.width), self.dtype), indices


class Gather(_Indexed, OneOp):
    ops = gm.take, jnp.take
    usage = "gather [DTYPE] [sorted|equal] M of NxW"
    pattern = f"gather {_DTYPE}{_SPREAD}{size('picks')} of {size('size')}x{size('width')}"

    def __str__(self) -> str:
        return _name("gather", self.dtype, self.spread, f"{self.picks} of {self.size}x{self.width}")

    def draw_inputs(self, key: jax.Array) -> Inputs:
        return self._draw(key, self.size)

    def through(self, op: Callable[..., Any], *inputs: Any) -> Result:
        return op(*inputs, axis=0)

    def torch(self, *tensors: Any) -> Any:
        return tensors[0].index_select(0, tensors[1])


@dataclasses.dataclass(frozen=True)
class SegmentSum(_Indexed):
    op: str = "segment_sum"
    """With "scatter_add", ours makes the same sums as an update of zeros."""

    usage = "segment_sum|scatter_add [DTYPE] [sorted|equal] MxW into N"
    pattern = (
        f"(?P<op>segment_sum|scatter_add) {_DTYPE}{_SPREAD}"
        f"{size('picks')}x{size('width')} into {size('size')}"
    )

    def __str__(self) -> str:
        sizes = f"{self.picks}x{self.width} into {self.size}"
        return _name(self.op, self.dtype, self.spread, sizes)

    def draw_inputs(self, key: jax.Array) -> Inputs:
        return self._draw(key, self.picks)

    def ours(self, implementation: Implementation | None, *inputs: jax.Array) -> jax.Array:
        rows, indices = inputs
        if self.op == "segment_sum":
            return gm.segment_sum(rows, indices, self.size, implementation=implementation)
        zeros = jnp.zeros((self.size, self.width), rows.dtype)
        return gm.scatter_reduce(zeros, indices, rows, "add", implementation=implementation)

    def xla(self, *inputs: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(inputs[0], inputs[1], self.size)

    def torch(self, *tensors: Any) -> Any:
        rows, indices = tensors
        return rows.new_zeros(self.size, self.width).index_add_(0, indices, rows)


TABLES = {
    "memory": Table(
        Copy(512),
        Transpose((16384, 16384), (1, 0)),
        Transpose((16384, 16384), (1, 0), "int8"),
        Transpose((16, 4096, 32, 128), (0, 2, 1, 3)),
        Gather(65536, 131072, 4096),
        Gather(1048576, 4194304, 128),
        SegmentSum(65536, 8192, 2048),
        SegmentSum(1048576, 131072, 128, "float32"),
        rank=60,
    ),
}
