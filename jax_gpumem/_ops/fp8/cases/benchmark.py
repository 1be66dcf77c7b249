"""The benchmark's rows on e4m3 values with float32 scales. Other arrays are bfloat16."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

import jax_gpumem as gm
from jax_gpumem._cases.benchmark import BF16, MNK, Case, Inputs, Result, Table, size
from jax_gpumem._ops.fp8.scaling import BLOCK, Block, spread
from jax_gpumem._options import Implementation
from jax_gpumem._timing import normal

_LARGEST = float(jnp.finfo(jnp.float8_e4m3fn).max)


@dataclasses.dataclass(frozen=True)
class Scaled(Case):
    """The inputs are both operands, their scales, and the left scales transposed for PyTorch."""

    scaling: str
    m: int
    n: int
    k: int

    usage = "fp8 tensor|rows|block MxNxK"
    pattern = f"fp8 (?P<scaling>tensor|rows|block) {MNK}"

    def __str__(self) -> str:
        return f"fp8 {self.scaling} {self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def compute_bound(self) -> bool:
        return min(self.m, self.n, self.k) > 2 * BLOCK

    @property
    def input_bytes(self) -> int:
        return (self.m + self.n) * self.k

    @property
    def _blocks(self) -> tuple[Block, Block]:
        return {
            "tensor": (Block(self.m, self.k), Block(self.n, self.k)),
            "rows": (Block(1, self.k), Block(1, self.k)),
            "block": (Block(1, BLOCK), Block(BLOCK, BLOCK)),
        }[self.scaling]

    def draw_inputs(self, key: jax.Array) -> Inputs:
        sides = zip(jax.random.split(key), (self.m, self.n), self._blocks, strict=True)
        (a, a_scales), (b, b_scales) = (
            gm.quantize(normal(own, (rows, self.k), jnp.float32), block, implementation="xla")
            for own, rows, block in sides
        )
        return a, b, a_scales, b_scales, a_scales.T

    def ours(self, implementation: Implementation | None, *inputs: jax.Array) -> Result:
        a, b, a_scales, b_scales, _ = inputs
        lhs, rhs = self._blocks
        return gm.scaled_matmul(
            *(a, b, a_scales, b_scales, BF16),
            lhs_block_shape=lhs,
            rhs_block_shape=rhs,
            implementation=implementation,
        )

    def xla(self, *inputs: jax.Array) -> Result:
        a, b, a_scales, b_scales, _ = inputs
        if self.scaling == "block":
            a, b = (x.astype(BF16) for x in self._dequantized(inputs))
            return a @ b.T
        sums = jnp.matmul(a, b.T, preferred_element_type=jnp.float32)
        return (sums * a_scales * b_scales.T).astype(BF16)

    def reference(self, *inputs: jax.Array) -> Result:
        a, b = self._dequantized(inputs)
        return a @ b.T

    def _dequantized(self, inputs: Inputs) -> list[jax.Array]:
        sides = zip(inputs[:2], inputs[2:4], self._blocks, strict=True)
        return [x.astype(s.dtype) * spread(s, block, x.shape) for x, s, block in sides]

    def torch(self, *tensors: Any) -> Any:
        import torch

        a, b, a_scales, b_scales, a_scales_transposed = tensors
        if self.scaling == "block":
            a_scales = a_scales_transposed.T
        return torch._scaled_mm(a, b.T, a_scales, b_scales.T, out_dtype=torch.bfloat16)


@dataclasses.dataclass(frozen=True)
class Quantize(Case):
    block_rows: int
    block_columns: int
    m: int
    k: int

    returned_whole = True
    usage = "quantize RxC of MxK"
    pattern = f"quantize {size('block_rows')}x{size('block_columns')} of {size('m')}x{size('k')}"

    def mistake(self) -> str | None:
        left_over = self.m % self.block_rows or self.k % self.block_columns
        return "has blocks that do not divide the matrix" if left_over else None

    def __str__(self) -> str:
        return f"quantize {self.block_rows}x{self.block_columns} of {self.m}x{self.k}"

    def draw_inputs(self, key: jax.Array) -> Inputs:
        return (normal(key, (self.m, self.k), BF16),)

    def ours(self, implementation: Implementation | None, *inputs: jax.Array) -> Result:
        block = self.block_rows, self.block_columns
        return gm.quantize(inputs[0], block, implementation=implementation)

    def xla(self, *inputs: jax.Array) -> Result:
        values, scales = self.reference(inputs[0].astype(jnp.float32))
        return values.astype(jnp.float8_e4m3fn), scales

    def reference(self, *inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        (x,) = inputs
        blocks = x.reshape(-1, self.block_rows, self.k // self.block_columns, self.block_columns)
        scales = jnp.abs(blocks).max((1, 3), keepdims=True) / _LARGEST
        return (blocks / scales).reshape(x.shape), scales[:, 0, :, 0]


TABLES = {
    "fp8": Table(
        Scaled("tensor", 8192, 8192, 8192),
        Scaled("block", 4096, 7168, 16384),
        Scaled("block", 4096, 7168, 2048),
        Scaled("block", 64, 7168, 16384),
        rank=30,
    ),
    "quantize": Table(Quantize(1, 128, 16384, 7168), Quantize(128, 128, 7168, 16384), rank=31),
}
