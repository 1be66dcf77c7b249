"""The persistent kernels, with the operands of ffi/kernels/ragged/ragged_operands.cuh."""

import dataclasses

from jax_gpumem._card import Card
from jax_gpumem._cuda.entry_point import Argument, braced, pointer, u32
from jax_gpumem._gemm import budget, fused_planner
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.cuda.kernel import A, B, Members, Part, TiledOperand
from jax_gpumem._gemm.cuda.with_tma import BlackwellGemm, HopperGemm, PersistentGemm
from jax_gpumem._gemm.fusion import Fusion
from jax_gpumem._ops.ragged import planner
from jax_gpumem._ops.ragged.forms import Form
from jax_gpumem._ops.ragged.planner import UNIT_BYTES, RaggedArrangement


@dataclasses.dataclass(frozen=True)
class RaggedGemm(PersistentGemm):
    """Its inputs are each term's `a` and weights, then the int32 group sizes and any indices."""

    problem: RaggedArrangement

    _clips = False  # Clipped loads need tiles that start at multiples of their height.

    @property
    def name(self) -> str:
        axis = "depth" if self.problem.form is Form.DEPTH else "rows"
        variant = "_gather" * (self.problem.gathered is not None)
        variant += "_sum" * (self.problem.terms > 1)
        return f"{super().name}_ragged_{axis}{variant}"

    @property
    def _clusters(self) -> int:
        most = planner.most_blocks(self.problem, self.config, self.fusion)
        return min(most, self.card.sm_count)

    @property
    def _sizes_buffer(self) -> int:
        return super()._input_count * self.problem.terms

    @property
    def _input_count(self) -> int:
        return self._sizes_buffer + 1 + (self.problem.gathered is not None)

    def _members(self) -> Members:
        gather = "TmaGather" if self.card.has_tmem else "AsyncCopyGather"
        members = super()._members()
        if self.problem.form is not Form.DEPTH:
            store = "RaggedChunkStore<kResultType, kStagingBuffers>"
            members["Store"] = Part("ragged/ragged_store.cuh", store)
        return members | {
            "Operands": Part("ragged/ragged_operands.cuh", f"RaggedOperands<Config, {gather}>"),
            "kRaggedRows": self.problem.form is not Form.DEPTH,
            "kRaggedDepth": self.problem.form is Form.DEPTH,
            "kTerms": self.problem.terms,
            "kGathersA": self.problem.gathered == A,
            "kGathersB": self.problem.gathered == B,
        }

    def _source(self, operand: TiledOperand) -> Argument:
        if self.problem.terms > 1:
            name, buffer = f"second_{'ab'[operand.buffer]}", operand.buffer + 2
            second = self._map(operand, name, buffer, self._box_rows(operand))
            return braced(super()._source(operand), second)
        if operand.buffer != self.problem.gathered:
            return super()._source(operand)
        indices = pointer("const i32", "indices", self._sizes_buffer + 1)
        stack = self._stack(operand.buffer)
        if self.card.has_tmem:
            return braced(self._map(operand, "table", operand.buffer, box_rows=1), indices)
        table = pointer("const void", "table", operand.buffer)
        units = u32("row_units", stack.shape[1] * stack.dtype.itemsize // UNIT_BYTES)
        return braced(table, u32("table_rows", stack.shape[0]), units, indices)

    def _arguments(self) -> list[Argument]:
        problem = self.problem
        sizes = pointer("const i32", "sizes", self._sizes_buffer)
        groups = braced(sizes, u32("groups", problem.batch_size), u32("rows", problem.rows))
        extents = map(u32, "mnk", (problem.m.size, problem.c.shape[-1], problem.k.size))
        return [
            *map(self._source, self._operands),
            self._destination(by_tma=True, by_threads=problem.form is not Form.DEPTH),
            braced(braced(*extents, Argument("{groups, 1, 1}", {})), groups),
            u32("band", self.config.band),
        ]


class HopperRaggedGemm(RaggedGemm, HopperGemm):
    @property
    def _held_chunks(self) -> int:
        """Finding the groups' rows takes registers. Two chunks go straight to staging anyway."""
        most = 4 if self.problem.form is Form.DEPTH else 2 if self.result.dtype.itemsize == 4 else 3
        return min(super()._held_chunks, most)


class BlackwellRaggedGemm(RaggedGemm, BlackwellGemm):
    pass


def plan(
    problem: RaggedArrangement, config: GemmConfig | None, card: Card, fusion: Fusion | None = None
) -> RaggedGemm:
    """Completes `config`, or picks one. Raises an `Obstacle` if the card cannot run it."""
    config, tma_operands = planner.complete(problem, config, card, fusion), 0
    if fusion is not None:
        config, tma_operands = fused_planner.fitted(problem, fusion, config, card)
    kernel = BlackwellRaggedGemm if card.has_tmem else HopperRaggedGemm
    return kernel(problem, budget.with_stages(config, card), card, fusion, tma_operands)
