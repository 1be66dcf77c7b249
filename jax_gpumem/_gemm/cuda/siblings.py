"""The host's side of ffi/kernels/gemm/sibling_gemm.cuh."""

import dataclasses
import math

import jax

from jax_gpumem._cuda.entry_point import Argument, braced, u32
from jax_gpumem._gemm import budget
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.cuda import arguments
from jax_gpumem._gemm.cuda.kernel import Members
from jax_gpumem._gemm.cuda.with_tma import HopperSplitGemm


@dataclasses.dataclass(frozen=True)
class SiblingGemm(HopperSplitGemm):
    """Its inputs are `a`, and each product's `b`. The products differ only in N."""

    others: tuple[Arrangement, ...] = ()
    """The products after `problem`."""

    header, template = "gemm/sibling_gemm.cuh", "SiblingGemm"

    @property
    def name(self) -> str:
        return f"{super().name}_siblings"

    @property
    def _each(self) -> list[HopperSplitGemm]:
        """The kernels that would make the products one by one."""
        return [HopperSplitGemm(x, self.config, self.card) for x in (self.problem, *self.others)]

    @property
    def _results(self) -> list[jax.ShapeDtypeStruct]:
        return [x.result for x in self._each]

    @property
    def _result_alignment(self) -> int:
        return math.gcd(*(x._result_alignment for x in self._each))

    @property
    def _clusters(self) -> int:
        return sum(x._clusters for x in self._each)

    def _members(self) -> Members:
        return super()._members() | {"kSiblings": len(self._each)}

    def _arguments(self) -> list[Argument]:
        each, siblings, first_block = self._each, [], 0
        for i, gemm in enumerate(each):
            problem, (_, weights) = gemm.problem, sorted(gemm._operands)
            c = arguments.strided_matrices(f"c{i}", 1 + len(each) + i, problem, problem.c)
            place = u32(f"columns{i}", problem.n.size), u32(f"first_block{i}", first_block)
            siblings.append(braced(gemm._nth_source(weights, i), c, *place))
            first_block += budget.blocks(problem, self.config)
        return [
            self._source(min(self._operands)),
            braced(*siblings),
            u32("rows", self.problem.m.size),
            u32("k", self.problem.k.size),
            u32("band", self.config.band),
            u32("layers", self.config.cluster_k),
        ]
