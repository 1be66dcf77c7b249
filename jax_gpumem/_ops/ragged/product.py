"""One use of the ragged primitive, as the choice of implementation sees it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.core import ShapedArray

from jax_gpumem._core.contraction import Contraction, Side
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import support
from jax_gpumem._gemm.arrangement import SWIZZLE_ATOM, TMA_GRANULE
from jax_gpumem._ops.ragged import planner
from jax_gpumem._ops.ragged.forms import Form
from jax_gpumem._ops.ragged.planner import RaggedArrangement
from jax_gpumem._options import Implementation


@dataclasses.dataclass(frozen=True)
class RaggedProduct:
    operands: Sequence[ShapedArray]
    """The primitive's."""
    out: ShapedArray
    form: Form
    indexed: Side | None
    precision: Any

    def arranged(
        self, implementation: Implementation, stored_as: np.dtype | None = None
    ) -> RaggedArrangement | None:
        """A kernel's view of it, or None if it is empty and needs no kernel.

        No kernel sums rows, and only the CUDA ones gather. They do so for 16-bit operands, since
        float32 ones need a copy to round or transpose them.
        """
        lhs, rhs, group_sizes, *indices = self.operands
        dtype = support.operand_dtype(lhs.dtype, rhs.dtype, self.out.dtype, self.precision)
        letters = "g" + "".join(self.form.letters(self.indexed)[:2]) + "r" * len(indices)
        extents = (size for x in (group_sizes, lhs, rhs, *indices) for size in x.shape)
        sizes = dict(zip(letters, extents, strict=True))
        if not all(isinstance(size, int) for size in sizes.values()):
            raise Obstacle("the shapes are symbolic")
        if 0 in sizes.values():
            return None
        is_cuda = implementation == "cuda"
        gathers = is_cuda and self.indexed is not Side.OUT and dtype.itemsize == 2
        problem = planner.arrange(
            *(self.form, sizes, dtype, self.out.dtype if stored_as is None else stored_as),
            granule=TMA_GRANULE if is_cuda else SWIZZLE_ATOM,
            gathered=self.indexed if gathers else None,
        )
        stacks = {"left operand": problem.a, "right operand": problem.b, "result": problem.c}
        support.check_not_too_long({f"the {name}": x.shape for name, x in stacks.items()})
        return problem


def contraction_of(problem: RaggedArrangement) -> Contraction:
    """The labels of the arrays that the kernel takes and gives."""
    return Contraction(*(tuple(map(ord, x)) for x in problem.form.letters(problem.gathered)))
