"""Plans the CUDA or the Pallas kernel for a ragged product."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jax_gpumem._card import Card
from jax_gpumem._core.contraction import Labels, Side
from jax_gpumem._core.op import Site
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.fusion import Fusion
from jax_gpumem._gemm.product import FusedKernel, describe_copies, run, run_fused, to_stacks
from jax_gpumem._ops.ragged import cuda
from jax_gpumem._ops.ragged.planner import RaggedArrangement
from jax_gpumem._ops.ragged.primitive import (
    with_rows_gathered,
)
from jax_gpumem._ops.ragged.product import contraction_of
from jax_gpumem._options import Implementation


class RaggedKernel(NamedTuple):
    launch: FusedKernel
    """Takes the stacks `a` and `b`, the sizes and any indices, and an epilogue's operands."""
    config: GemmConfig
    problem: RaggedArrangement
    indexed: Side | None

    @property
    def copies(self) -> str:
        gathers_first = self.indexed is not self.problem.gathered
        return "; XLA gathers the rows first" * gathers_first + describe_copies(self.problem)

    def run(
        self,
        lhs: jax.Array,
        rhs: Sequence[jax.Array],
        routing: Sequence[jax.Array],
        operands: Sequence[tuple[jax.Array, Labels]] = (),
    ) -> list[jax.Array]:
        if self.problem.gathered is None:
            lhs, *rhs = with_rows_gathered((lhs, *rhs), self.indexed, *routing[1:])
            routing = routing[:1]
        matrices = 1 + len(rhs)

        def kernel(*stacks: jax.Array) -> list[jax.Array]:
            return self.launch(*stacks[:matrices], *routing, *stacks[matrices:])

        contraction, shape = contraction_of(self.problem), self.problem.c.unpadded_shape
        return run_fused(kernel, self.problem, contraction, lhs, rhs, operands, shape)

    def run_terms(self, *operands: jax.Array) -> jax.Array:
        """Takes the primitive's operands."""
        (*first, lhs, rhs, sizes), problem = operands, self.problem
        contraction = contraction_of(problem)
        stacks = to_stacks(problem, contraction, *first)

        def kernel(*second: jax.Array) -> jax.Array:
            return self.launch(*stacks, *second, sizes)[0]

        return run(kernel, problem, contraction, lhs, rhs)


def plan_kernel(
    site: Site,
    implementation: Implementation,
    problem: RaggedArrangement,
    card: Card,
    fusion: Fusion | None = None,
) -> RaggedKernel:
    request, side = site.request, site.params["indexed"]
    if implementation == "cuda":
        gemm = cuda.plan(problem, request.config, card, fusion)
        return RaggedKernel(gemm.run, gemm.config, problem, side)
    from jax_gpumem._ops.ragged.pallas import gemm as pallas  # Late: Pallas is slow to import.

    config = pallas.plan(problem, problem.form, request.config, card, request.interpret, fusion)
    launch = functools.partial(pallas.ragged_gemm, problem, problem.form, config, fusion)
    return RaggedKernel(launch, config, problem, side)
