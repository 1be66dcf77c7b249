"""The kernels that load by TMA: Hopper's two, and Blackwell's."""

import math

from jax_gpumem._card import MAX_SHARED_BYTES
from jax_gpumem._cuda.gemm import arguments
from jax_gpumem._cuda.gemm.arguments import Argument
from jax_gpumem._cuda.gemm.kernel import B, C, Constants, Gemm, Operand
from jax_gpumem._gemm import budget
from jax_gpumem._gemm.arrangement import TMA_GRANULE
from jax_gpumem._gemm.budget import CHUNK_ROWS, PANEL

# More than any card holds. The launcher cuts the grid to what this one does.
_MAX_CLUSTERS = 1024
_MAX_BOX_ROWS = 256
_BLACKWELL_THREADS = 7 * 32


class _LoadsByTma(Gemm):
    def _loader_constants(self) -> Constants:
        constants: Constants = {
            "kCtaGroup": budget.cta_group(self.config, self.card),
            "kKGroupSize": self.config.k_group_size,
            "kClips": self._clips,
            "kScaleStepA": 0,
            "kScaleStepB": 0,
        }
        for side, axis, operand in zip("AB", "MN", self._operands, strict=True):
            constants |= {
                f"kCluster{axis}": operand.cluster,
                f"kBatchAxes{side}": arguments.batch_axes(
                    self.problem, self._stack(operand.buffer)
                ),
                f"kBoxRows{side}": self._box_rows(operand),
            }
        return constants

    def _operand_maps(self) -> list[Argument]:
        return list(map(self._source, self._operands))

    def _source(self, operand: Operand) -> Argument:
        def tensor_map(name: str, buffer: int, box_rows: int) -> Argument:
            where = name, buffer, self.problem, self._stack(operand.buffer)
            return arguments.tensor_map(*where, box_rows, multiplied=True)

        name, rows = "ab"[operand.buffer], self._box_rows(operand)
        whole = tensor_map(name, operand.buffer, rows)
        if operand.buffer == B and self._products > 1:
            return arguments.braced(whole, tensor_map("up", B + 1, rows))
        if not self._clips:
            return whole
        if not self._is_k_major(operand.buffer):
            return arguments.braced(whole, whole)
        result = self.problem.c
        left_over = result.shape[result.runs.index(operand.run)] % rows
        return arguments.braced(whole, tensor_map(f"{name}_edge", operand.buffer, left_over or 1))

    @property
    def _clips(self) -> bool:
        """Whether it takes clipped_loader.cuh, whose gain was measured on Hopper."""
        return not self.card.has_tmem and not self.problem.is_symbolic

    def _box_rows(self, operand: Operand) -> int:
        # In a pair too, a CTA fetches one share of the cluster's tile of B.
        sharers = self.config.cluster_m * self.config.cluster_n // operand.cluster
        k_major = self._is_k_major(operand.buffer)
        share = budget.loaded_rows(operand.tile, k_major) // sharers
        if operand.buffer == B and budget.cta_group(self.config, self.card) == 1:
            share //= self._products
        return share // math.ceil(share / _MAX_BOX_ROWS) if k_major else math.gcd(share, PANEL)


class StoresChunks(_LoadsByTma):
    def _store_constants(self, staging_buffers: int) -> Constants:
        return {
            "kStagingBuffers": staging_buffers,
            "kBoxRowsC": CHUNK_ROWS,
            "kEvictionC": self._eviction(C),
            "kRaggedRows": False,
            "kRaggedDepth": False,
        }

    def _arguments(self) -> list[Argument]:
        c = self._destination(self._stores_by_tma)
        return [*self._operand_maps(), c, *self._shape_and_band()]

    @property
    def _stores_by_tma(self) -> bool:
        return self._result_alignment == TMA_GRANULE.row_bytes

    @property
    def _clusters(self) -> int:
        if not self._is_persistent:
            return super()._clusters
        return _MAX_CLUSTERS if self.problem.is_symbolic else min(super()._clusters, _MAX_CLUSTERS)


class HopperGemm(StoresChunks):
    header, template = "hopper_gemm.cuh", "HopperGemm"

    def _own_constants(self) -> Constants:
        return {
            **self._loader_constants(),
            **self._store_constants(budget.STAGING_BUFFERS),
            "kConsumers": budget.consumers(self.config),
            "kPingPong": self.config.ping_pong,
            "kHeldChunks": self._held_chunks,
        }

    @property
    def _held_chunks(self) -> int:
        return budget.held_chunks(self.config, self.result.dtype.itemsize, self._stores_by_tma)

    @property
    def _is_persistent(self) -> bool:
        return True


class BlackwellGemm(StoresChunks):
    header, template = "blackwell_gemm.cuh", "BlackwellGemm"

    def _own_constants(self) -> Constants:
        return {
            **self._loader_constants(),
            # Half as many warps share the same staging.
            **self._store_constants(2 * budget.STAGING_BUFFERS),
            "kDynamicSchedule": not self.config.static_schedule,
        }

    @property
    def _is_persistent(self) -> bool:
        return self.config.static_schedule

    @property
    def _threads(self) -> int:
        return _BLACKWELL_THREADS

    @property
    def _shared_bytes(self) -> int:
        """A CTA that takes all of an SM's tensor memory must keep others off that SM."""
        over_half = (MAX_SHARED_BYTES // 2048 + 2) * 1024
        return max(super()._shared_bytes, over_half)


class HopperSplitGemm(_LoadsByTma):
    header, template = "hopper_split_gemm.cuh", "HopperSplitGemm"

    def _own_constants(self) -> Constants:
        return {
            **self._loader_constants(),
            "kConsumers": budget.consumers(self.config),
            "kTransposed": budget.swaps_operands(self.config),
        }

    def _arguments(self) -> list[Argument]:
        return [
            *self._operand_maps(),
            self._destination(by_tma=False),
            *self._shape_and_band(),
            self._split_stride(),
            arguments.number("layers", self.config.cluster_k),
        ]
