"""The kernels that load by TMA: Hopper's two, and Blackwell's two."""

import math

from jax_gpumem._card import MAX_SHARED_BYTES
from jax_gpumem._cuda.entry_point import Argument, braced, u32
from jax_gpumem._gemm import budget
from jax_gpumem._gemm.arrangement import TMA_GRANULE
from jax_gpumem._gemm.budget import CHUNK_ROWS, PANEL
from jax_gpumem._gemm.cuda import arguments
from jax_gpumem._gemm.cuda.kernel import B, C, Gemm, Members, Part, TiledOperand

# No card holds this many clusters. The launcher cuts the grid to what the card does hold.
_MAX_CLUSTERS = 1024
_MAX_BOX_ROWS = 256
_WGMMA_MAIN_LOOP = Part("gemm/hopper_parts.cuh", "WgmmaMainLoop<Config>")


class _LoadsByTma(Gemm):
    def _members(self) -> Members:
        x, y = (operand.cluster for operand in self._operands)
        cluster = f"ClusterGrid<{x}, {y}, {budget.cta_group(self.config, self.card)}>"
        if not budget.is_persistent(self.config):
            cluster = f"ClusterLayer<{x}, {y}>"
        members: Members = super()._members() | {
            "Cluster": Part("gpumem/cluster.cuh", cluster),
            "Operands": Part("gemm/dense_operands.cuh", "DenseOperands<Config>"),
            "kKGroupSize": self.config.k_group_size,
            "kClips": self._clips,
        }
        for side, operand in zip("AB", self._operands, strict=True):
            stack = self._stack(operand.buffer)
            members[f"kBatchAxes{side}"] = arguments.batch_axes(self.problem, stack)
            members[f"kBoxRows{side}"] = self._box_rows(operand)
        return members

    def _map(self, operand: TiledOperand, name: str, buffer: int, box_rows: int) -> Argument:
        """A tensor map of `buffer`, which is laid out like `operand`."""
        stack = self._stack(operand.buffer)
        return arguments.tensor_map(name, buffer, self.problem, stack, box_rows, multiplied=True)

    def _source(self, operand: TiledOperand) -> Argument:
        return self._nth_source(operand, 0)

    def _nth_source(self, operand: TiledOperand, number: int) -> Argument:
        """`number` counts the weights, in a launch that has several products' in a row."""
        name, rows = "ab"[operand.buffer] + f"{number or ''}", self._box_rows(operand)
        whole = self._map(operand, name, buffer := operand.buffer + number, rows)
        if operand.buffer == B and self._products > 1:
            return braced(whole, self._map(operand, "up", B + 1, rows))
        if not self._clips:
            return whole
        if not self._is_k_major(operand.buffer):
            return braced(whole, whole)
        result = self.problem.c
        left_over = result.shape[result.runs.index(operand.run)] % rows
        return braced(whole, self._map(operand, f"{name}_edge", buffer, left_over or 1))

    @property
    def _clips(self) -> bool:
        """Whether loads leave out the rows past the edge. The gain was measured on Hopper."""
        return not self.card.has_tmem and not self.problem.is_symbolic

    def _box_rows(self, operand: TiledOperand) -> int:
        # In a pair too, a CTA fetches one share of the cluster's tile of B.
        sharers = self.config.cluster_m * self.config.cluster_n // operand.cluster
        k_major = self._is_k_major(operand.buffer)
        share = budget.loaded_rows(operand.tile, k_major) // sharers
        if operand.buffer == B and budget.cta_group(self.config, self.card) == 1:
            share //= self._products
        return share // math.ceil(share / _MAX_BOX_ROWS) if k_major else math.gcd(share, PANEL)


class PersistentGemm(_LoadsByTma):
    """A kernel whose CTAs each take many tiles. A family of ops subclasses it to replace parts."""

    def _members(self) -> Members:
        store = Part("gpumem/copier_store.cuh", "CopierChunkStore<kResultType, kResultAlignment>")
        if self._stores_by_tma:
            options = f"kResultType, kStagingBuffers, (1U << kBatchRank) - 1, {self._eviction(C)}"
            store = Part("gpumem/tile_store.cuh", f"TmaChunkStore<{options}>")
        return super()._members() | {"Store": store, "kBoxRowsC": CHUNK_ROWS}

    def _arguments(self) -> list[Argument]:
        c = self._destination(self._stores_by_tma)
        return [*map(self._source, self._operands), c, *self._shape_and_band()]

    @property
    def _stores_by_tma(self) -> bool:
        has_matrices = self.fusion is None or self.fusion.stored > 0
        return has_matrices and self._result_alignment == TMA_GRANULE.row_bytes

    @property
    def _clusters(self) -> int:
        if not self._is_persistent:
            return super()._clusters
        return _MAX_CLUSTERS if self.problem.is_symbolic else min(super()._clusters, _MAX_CLUSTERS)


class HopperGemm(PersistentGemm):
    header, template = "gemm/hopper_gemm.cuh", "HopperGemm"
    _is_persistent = True

    def _members(self) -> Members:
        return super()._members() | {
            "MainLoop": _WGMMA_MAIN_LOOP,
            "Epilogue": self._epilogue,
            "kStagingBuffers": budget.STAGING_BUFFERS,
            "kConsumers": budget.consumers(self.config),
            "kPingPong": self.config.ping_pong,
            "kHeldChunks": self._held_chunks,
        }

    @property
    def _epilogue(self) -> Part:
        if self.fusion and self.fusion.reductions:
            return Part("gemm/reducing_epilogue.cuh", "HopperReducingEpilogue<Config>")
        name = "HopperFusedEpilogue" if self.fusion else "HopperPlainEpilogue"
        return Part("gemm/hopper_parts.cuh", f"{name}<Config>")

    @property
    def _held_chunks(self) -> int:
        return budget.held_chunks(self.config, self.result.dtype.itemsize, self._stores_by_tma)


class HopperDenseGemm(HopperGemm):
    def __post_init__(self) -> None:
        """Its loaders and stores take every width."""


class BlackwellGemm(PersistentGemm):
    header, template = "gemm/blackwell_gemm.cuh", "BlackwellGemm"
    _threads = 7 * 32  # Four warps store, one loads, one multiplies and one schedules.

    def _members(self) -> Members:
        epilogue = "BlackwellFusedEpilogue" if self.fusion else "BlackwellPlainEpilogue"
        return super()._members() | {
            "Epilogue": Part("gemm/blackwell_parts.cuh", f"{epilogue}<Config>"),
            # Half as many warps as on Hopper share the same space.
            "kStagingBuffers": 2 * budget.STAGING_BUFFERS,
            "kDynamicSchedule": not self.config.static_schedule,
        }

    @property
    def _is_persistent(self) -> bool:
        return self.config.static_schedule

    @property
    def _shared_bytes(self) -> int:
        """A CTA that takes all of an SM's tensor memory must keep others off that SM."""
        over_half = (MAX_SHARED_BYTES // 2048 + 2) * 1024
        return max(super()._shared_bytes, over_half)


class _SplitGemm(_LoadsByTma):
    """A kernel whose clusters each take one block of tiles, and divide its K."""

    def _members(self) -> Members:
        return super()._members() | {"kTransposed": budget.swaps_operands(self.config)}

    def _arguments(self) -> list[Argument]:
        return [
            *map(self._source, self._operands),
            self._destination(by_tma=False),
            *self._shape_and_band(),
            self._split_stride(),
            u32("layers", self.config.cluster_k),
        ]


class HopperSplitGemm(_SplitGemm):
    header, template = "gemm/hopper_split_gemm.cuh", "HopperSplitGemm"

    def _members(self) -> Members:
        return super()._members() | {
            "MainLoop": _WGMMA_MAIN_LOOP,
            "kPingPong": False,
            "kConsumers": budget.consumers(self.config),
        }


class BlackwellSplitGemm(_SplitGemm):
    header, template = "gemm/blackwell_split_gemm.cuh", "BlackwellSplitGemm"
    _threads = 6 * 32  # Four warps read the sums, one loads and one multiplies.
