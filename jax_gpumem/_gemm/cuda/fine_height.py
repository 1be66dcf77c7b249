"""Hopper's persistent kernel, with the parts of ffi/kernels/gemm/fine_height.cuh."""

import dataclasses
import math

from jax_gpumem._cuda.entry_point import Argument, braced, u32
from jax_gpumem._gemm import budget
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.cost import Workload
from jax_gpumem._gemm.cuda import arguments
from jax_gpumem._gemm.cuda.kernel import C, Members, Part, TiledOperand
from jax_gpumem._gemm.cuda.with_tma import HopperDenseGemm
from jax_gpumem._gemm.fusion import Fusion
from jax_gpumem._integers import round_up


def adapted(config: GemmConfig, problem: Arrangement, fusion: Fusion | None) -> GemmConfig:
    """Where this kernel cannot serve, a fine height falls to the power of two below it."""
    if not budget.has_fine_height(config):
        return config
    if fusion is None and not problem.is_symbolic and Workload.of(problem).takes_fine_heights:
        return config
    return dataclasses.replace(config, tile_m=2 ** int(math.log2(config.tile_m)))


class HopperFineHeightGemm(HopperDenseGemm):
    @property
    def name(self) -> str:
        """It names the heights that share the cubin."""
        height, tallest = self.config.tile_m, budget.tallest_sibling(self.config)
        return super().name.replace(f"_{height}x", f"_up_to_{tallest}x")

    @property
    def _operands(self) -> tuple[TiledOperand, TiledOperand]:
        columns, rows = super()._operands
        return columns, rows._replace(tile=budget.tallest_sibling(self.config))

    @property
    def _epilogue(self) -> Part:
        return Part("gemm/transposing_epilogue.cuh", "TransposingEpilogue<Config>")

    def _members(self) -> Members:
        members: Members = super()._members() | {
            "Operands": Part("gemm/fine_height.cuh", "FineHeightOperands<Config>"),
            "MainLoop": Part("gemm/fine_height.cuh", "FineHeightMainLoop<Config>"),
            "kBoxRowsC": budget.HEIGHT_STEP,
            "kStagingBuffers": budget.FINE_STAGING_BUFFERS,
            "kEvictionC": self._eviction(C),
        }
        del members["Store"], members["kHeldChunks"]
        return members

    def _arguments(self) -> list[Argument]:
        problem, config, step = self.problem, self.config, budget.HEIGHT_STEP
        (columns, rows), (shape, band) = self._operands, self._shape_and_band()
        slice_rows = round_up(math.ceil(config.tile_m / config.cluster_n), step)
        return [
            self._source(columns),
            self._map(rows, "a", rows.buffer, slice_rows),
            arguments.tensor_map("c", C, problem, problem.c, step, multiplied=False),
            braced(shape, u32("height", config.tile_m)),
            band,
        ]
