"""Arranges a ragged product, and plans its CUDA or Pallas kernel."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_gpumem._core.contraction import Contraction, Labels, Side
from jax_gpumem._core.kernel_op import Task
from jax_gpumem._core.op import Site
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import support
from jax_gpumem._gemm.arrangement import SWIZZLE_ATOM, TMA_GRANULE
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.fusion import Fusion
from jax_gpumem._gemm.product import FusedKernel, describe_copies, run_fused, to_stacks
from jax_gpumem._ops.ragged import cuda, planner
from jax_gpumem._ops.ragged.planner import RaggedArrangement
from jax_gpumem._ops.ragged.primitive import with_rows_gathered
from jax_gpumem._options import Implementation


def arranged(
    site: Site, implementation: Implementation, stored_as: np.dtype
) -> RaggedArrangement | None:
    """A kernel's view of the product, or None if it is empty and needs no kernel.

    No kernel sums rows, and only the CUDA ones gather. They do so for 16-bit operands, since
    float32 ones need a copy to round or transpose them.
    """
    (lhs, rhs, group_sizes, *indices), (out,) = site.operands, site.results
    form, indexed = site.params["form"], site.params["indexed"]
    dtype = support.operand_dtype(lhs.dtype, rhs.dtype, out.dtype, site.params["precision"])
    letters = "g" + "".join(form.letters(indexed)[:2]) + "r" * len(indices)
    extents = (size for x in (group_sizes, lhs, rhs, *indices) for size in x.shape)
    sizes = dict(zip(letters, extents, strict=True))
    if not all(isinstance(size, int) for size in sizes.values()):
        raise Obstacle("the shapes are symbolic")
    if 0 in sizes.values():
        return None
    is_cuda = implementation == "cuda"
    gathers = is_cuda and indexed is not Side.OUT and dtype.itemsize == 2
    problem = planner.arrange(
        *(form, sizes, dtype, stored_as),
        granule=TMA_GRANULE if is_cuda else SWIZZLE_ATOM,
        gathered=indexed if gathers else None,
    )
    stacks = {"left operand": problem.a, "right operand": problem.b, "result": problem.c}
    support.check_not_too_long({f"the {name}": x.shape for name, x in stacks.items()})
    return problem


def _contraction_of(problem: RaggedArrangement) -> Contraction:
    """The labels of the arrays that the kernel takes and gives."""
    return Contraction(*(tuple(map(ord, x)) for x in problem.form.letters(problem.gathered)))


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

        contraction, shape = _contraction_of(self.problem), self.problem.c.unpadded_shape
        return run_fused(kernel, self.problem, contraction, lhs, rhs, operands, shape)

    def run_terms(self, *operands: jax.Array) -> jax.Array:
        """Adds two products in one launch. It takes the primitive's operands."""
        (*first, lhs, rhs, sizes), problem = operands, self.problem
        contraction = _contraction_of(problem)
        stacks = to_stacks(problem, contraction, *first)

        def kernel(*second: jax.Array) -> list[jax.Array]:
            return self.launch(*stacks, *second, sizes)

        return run_fused(kernel, problem, contraction, lhs, [rhs], (), problem.c.unpadded_shape)[0]


def plan_kernel(task: Task[RaggedArrangement], fusion: Fusion | None) -> RaggedKernel:
    site, implementation, problem, card = task
    request, side = site.request, site.params["indexed"]
    if implementation == "cuda":
        gemm = cuda.plan(problem, request.config, card, fusion)
        return RaggedKernel(gemm.run, gemm.config, problem, side)
    from jax_gpumem._ops.ragged.pallas import gemm as pallas  # Late: Pallas is slow to import.

    config = pallas.plan(problem, problem.form, request.config, card, request.interpret, fusion)
    launch = functools.partial(pallas.ragged_gemm, problem, problem.form, config, fusion)
    return RaggedKernel(launch, config, problem, side)
