"""The kernel that applies an epilogue to the workspace of a split K."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jax_gpumem._cuda.entry_point import Argument, u32, u64
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.cuda import arguments
from jax_gpumem._gemm.cuda.kernel import A, B, Gemm, TiledOperand
from jax_gpumem._gemm.cuda.sum_parts import sum_parts

_ROWS, _WARP_THREADS, _MAX_WIDTH = 4, 32, 4
_WORKSPACE = 2


@dataclasses.dataclass(frozen=True)
class FinishParts(Gemm):
    """Its inputs are `a` and `b`, for their sizes alone, then the workspace and the operands."""

    parts: int = 1

    header, template = "gemm/finish_parts.cuh", "FinishParts"
    name = "gpumem_finish_parts"
    _input_count = _WORKSPACE + 1
    _threads = _ROWS * _WARP_THREADS
    _shared_bytes = 0

    @classmethod
    def after(cls, gemm: Gemm) -> "FinishParts":
        width = math.gcd(gemm.problem.n.size, _MAX_WIDTH)
        tiling = GemmConfig(tile_m=_ROWS, tile_n=width * _WARP_THREADS, cluster_m=1, band=1)
        return cls(gemm.problem, tiling, gemm.card, gemm.fusion, parts=gemm.config.split_k)

    @property
    def _operands(self) -> tuple[TiledOperand, TiledOperand]:
        a = TiledOperand(A, self.problem.m, self.config.tile_m, 1)
        return a, TiledOperand(B, self.problem.n, self.config.tile_n, 1)

    def _arguments(self) -> list[Argument]:
        part = dataclasses.replace(self.problem.c, dtype=jnp.dtype(jnp.float32))
        return [
            arguments.strided_matrices("workspace", _WORKSPACE, self.problem, part),
            self._destination(by_tma=False),
            *self._shape_and_band(),
            u64("elements", math.prod(part.shape)),
            u32("parts", self.parts),
        ]


def run_to_the_end(gemm: Gemm, a: jax.Array, b: jax.Array, *rest: jax.Array) -> list[jax.Array]:
    """With `split_k`, the plain kernel runs first. A second adds the parts, with any epilogue."""
    if gemm.config.split_k == 1:
        return gemm.run(a, b, *rest)
    (workspace,) = dataclasses.replace(gemm, fusion=None).run(a, b)
    if gemm.fusion is None:
        return [sum_parts(workspace, gemm.problem.c)]
    return FinishParts.after(gemm).run(a, b, workspace, *rest)
