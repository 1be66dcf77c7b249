"""The persistent kernels and the mma.sync one, with the operands of ffi/kernels/ragged/."""

import dataclasses

import jax
import numpy as np

from jax_gpumem._card import Card
from jax_gpumem._cuda.buffer_kernel import BufferKernel, ceil_div
from jax_gpumem._cuda.entry_point import Argument, braced, pointer, u32
from jax_gpumem._gemm import budget, fused_planner
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.cuda.kernel import A, B, Gemm, Members, Part, TiledOperand
from jax_gpumem._gemm.cuda.mma_sync import MmaSyncGemm
from jax_gpumem._gemm.cuda.with_tma import BlackwellGemm, HopperGemm, PersistentGemm
from jax_gpumem._gemm.fusion import Fusion
from jax_gpumem._ops.ragged import planner
from jax_gpumem._ops.ragged.forms import Form
from jax_gpumem._ops.ragged.planner import UNIT_BYTES, RaggedArrangement

_SORTING_THREADS = 64
_GROUP_WORDS = 3


@dataclasses.dataclass(frozen=True)
class RaggedGemm(Gemm):
    """Its inputs are each term's `a` and weights, then the int32 group sizes and any indices."""

    problem: RaggedArrangement

    @property
    def name(self) -> str:
        axis = "depth" if self.problem.form is Form.DEPTH else "rows"
        variant = "_gather" * (self.problem.gathered is not None)
        variant += "_sum" * (self.problem.terms > 1)
        return f"{super().name}_ragged_{axis}{variant}"

    @property
    def _clusters(self) -> int:
        return planner.most_blocks(self.problem, self.config, self.fusion)

    @property
    def _sizes_buffer(self) -> int:
        return super()._input_count * self.problem.terms

    @property
    def _input_count(self) -> int:
        return self._sizes_buffer + 1 + (self.problem.gathered is not None)

    def _members(self) -> Members:
        return super()._members() | {
            "kRaggedRows": self.problem.form is not Form.DEPTH,
            "kRaggedDepth": self.problem.form is Form.DEPTH,
            "kTerms": self.problem.terms,
            "kGathersA": self.problem.gathered == A,
            "kGathersB": self.problem.gathered == B,
        }

    def _indices(self) -> Argument:
        return pointer("const i32", "indices", self._sizes_buffer + 1)

    def _gather_source(self, buffer: int) -> Argument:
        """A `GatherSource`, from which cp.async copies rows."""
        stack, table = self._stack(buffer), pointer("const void", "table", buffer)
        units = u32("row_units", stack.shape[1] * stack.dtype.itemsize // UNIT_BYTES)
        return braced(table, u32("table_rows", stack.shape[0]), units, self._indices())

    def _groups_and_band(self, columns: int) -> list[Argument]:
        """A `RaggedShape`, and the band."""
        problem, count = self.problem, u32("groups", self.problem.batch_size)
        extents = map(u32, "mnk", (problem.m.size, columns, problem.k.size))
        shape = braced(*extents, braced(count, Argument("1, 1", {})))
        return [braced(shape, self._groups()), u32("band", self.config.band)]

    def _groups(self) -> Argument:
        sizes = pointer("const i32", "sizes", self._sizes_buffer)
        return braced(sizes, Argument("groups", {}), u32("rows", self.problem.rows))


class _PersistentRaggedGemm(RaggedGemm, PersistentGemm):
    _clips = False  # Clipped loads need tiles that start at multiples of their height.

    @property
    def _clusters(self) -> int:
        return min(super()._clusters, self.card.sm_count)

    def _members(self) -> Members:
        gather = "TmaGather" if self.card.has_tmem else "AsyncCopyGather"
        members = super()._members()
        if self.problem.form is not Form.DEPTH:
            store = "RaggedChunkStore<kResultType, kStagingBuffers>"
            members["Store"] = Part("ragged/ragged_store.cuh", store)
        operands = Part("ragged/ragged_operands.cuh", f"RaggedOperands<Config, {gather}>")
        return members | {"Operands": operands, "kBalanced": False}

    def _source(self, operand: TiledOperand) -> Argument:
        if self.problem.terms > 1:
            name, buffer = f"second_{'ab'[operand.buffer]}", operand.buffer + 2
            second = self._map(operand, name, buffer, self._box_rows(operand))
            return braced(super()._source(operand), second)
        if operand.buffer != self.problem.gathered:
            return super()._source(operand)
        if self.card.has_tmem:
            return braced(self._map(operand, "table", operand.buffer, box_rows=1), self._indices())
        return self._gather_source(operand.buffer)

    def _arguments(self) -> list[Argument]:
        return [
            *map(self._source, self._operands),
            self._destination(by_tma=True, by_threads=self.problem.form is not Form.DEPTH),
            *self._groups_and_band(columns=self.problem.c.shape[-1]),
        ]


class HopperRaggedGemm(_PersistentRaggedGemm, HopperGemm):
    @property
    def _held_chunks(self) -> int:
        """Finding the groups' rows takes registers. Two chunks go straight to staging anyway."""
        most = 4 if self.problem.form is Form.DEPTH else 2 if self.result.dtype.itemsize == 4 else 3
        return min(super()._held_chunks, most)


class BalancedRaggedGemm(HopperRaggedGemm):
    """A weight gradient that takes its largest groups first. A small kernel lists them."""

    @property
    def name(self) -> str:
        return f"{super().name}_balanced"

    def run(self, *inputs: jax.Array) -> list[jax.Array]:
        count, place = self.problem.batch_size, self._sizes_buffer
        groups = BufferKernel(
            header="ragged/sort_groups.cuh",
            type=f"SortGroups<{_SORTING_THREADS}>",
            shape=[count, self.problem.rows],
            blocks=ceil_div(count, _SORTING_THREADS),
            threads=_SORTING_THREADS,
        )(inputs[place], out=jax.ShapeDtypeStruct((count, _GROUP_WORDS), np.uint32))
        return super().run(*inputs[:place], groups, *inputs[place + 1 :])

    def _members(self) -> Members:
        return super()._members() | {"kBalanced": True}

    def _groups(self) -> Argument:
        return pointer("const Group", "sorted_groups", self._sizes_buffer)


class BlackwellRaggedGemm(_PersistentRaggedGemm, BlackwellGemm):
    pass


class MmaSyncRaggedGemm(RaggedGemm, MmaSyncGemm):
    def _members(self) -> Members:
        operands = Part("ragged/mma_sync_operands.cuh", "RaggedMmaSyncOperands<Config>")
        return super()._members() | {"Operands": operands}

    def _strided_matrices(self, buffer: int) -> Argument:
        if buffer == self.problem.gathered:
            return self._gather_source(buffer)
        first = super()._strided_matrices(buffer)
        if self.problem.terms == 1:
            return first
        return braced(first, pointer("void", f"second_{'ab'[buffer]}", buffer + 2))

    def _shape_and_band(self) -> list[Argument]:
        # No tensor map clips the loads, and the weights need not have the result's padding.
        return self._groups_and_band(columns=self.problem.n.size)


def plan(
    problem: RaggedArrangement, config: GemmConfig | None, card: Card, fusion: Fusion | None = None
) -> RaggedGemm:
    """Completes `config`, or picks one. Raises an `Obstacle` if the card cannot run it."""
    config, tma_operands = planner.complete(problem, config, card, fusion), 0
    if fusion is not None:
        config, tma_operands = fused_planner.fitted(problem, fusion, config, card)
    hopper = BalancedRaggedGemm if planner.is_worth_balancing(problem) else HopperRaggedGemm
    persistent = BlackwellRaggedGemm if card.has_tmem else hopper
    kernel = MmaSyncRaggedGemm if config.mma_sync else persistent
    return kernel(problem, budget.with_stages(config, card), card, fusion, tma_operands)
