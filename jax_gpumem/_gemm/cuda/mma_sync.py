"""The kernel for cards without wgmma or tensor memory."""

from jax_gpumem._cuda.entry_point import Argument
from jax_gpumem._gemm.cuda.arguments import strided_matrices
from jax_gpumem._gemm.cuda.kernel import A, B, Gemm


class MmaSyncGemm(Gemm):
    header, template = "gemm/mma_sync_gemm.cuh", "MmaSyncGemm"

    def _arguments(self) -> list[Argument]:
        a, b = (strided_matrices("ab"[x], x, self.problem, self._stack(x)) for x in (A, B))
        return [
            a,
            b,
            self._destination(by_tma=False),
            *self._shape_and_band(),
            self._split_stride(),
        ]
