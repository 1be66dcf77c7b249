"""The kernel of ffi/kernels/hopper_ragged_gemm.cuh."""

import dataclasses

from jax_gpumem._cuda.gemm import arguments
from jax_gpumem._cuda.gemm.arguments import Argument, braced
from jax_gpumem._cuda.gemm.kernel import Constants
from jax_gpumem._cuda.gemm.with_tma import HopperGemm
from jax_gpumem._cuda.launch import Pointer, uint32
from jax_gpumem._gemm import budget, ragged_planner
from jax_gpumem._ragged import Form

_SIZES, _RESULT = 2, 3


@dataclasses.dataclass(frozen=True)
class HopperRaggedGemm(HopperGemm):
    """It takes `a`, `b` and the int32 group sizes."""

    form: Form = Form.ROWS

    header = "hopper_ragged_gemm.cuh"

    @property
    def name(self) -> str:
        return f"{super().name}_ragged_{'depth' if self.form is Form.DEPTH else 'rows'}"

    @property
    def _clips(self) -> bool:
        return False  # Its edge box needs tiles that start at multiples of their height.

    @property
    def _clusters(self) -> int:
        most = ragged_planner.most_blocks(self.problem, self.form, self.config)
        return min(most, self.card.sm_count)

    def _own_constants(self) -> Constants:
        return super()._own_constants() | {
            "kRaggedDepth": self.form is Form.DEPTH,
            "kHeldChunks": 0,  # Beside the stores at a group's end, any would spill.
        }

    def _arguments(self) -> list[Argument]:
        problem = self.problem
        where = _RESULT, problem, problem.c
        result = braced(
            arguments.tensor_map("c", *where, budget.CHUNK_ROWS, multiplied=False),
            arguments.strided_matrices("c_data", *where),
        )
        sizes = Argument("sizes", {"const i32* sizes": Pointer(_SIZES)})
        rows = (problem.k if self.form is Form.DEPTH else problem.m).size
        groups = braced(sizes, _number("groups", problem.batch_size), _number("rows", rows))
        m, n, k = problem.m.size, problem.c.shape[-1], problem.k.size
        batch = Argument("{groups, 1, 1}", {})
        shape = braced(_number("m", m), _number("n", n), _number("k", k), batch)
        return [*self._operand_maps(), result, groups, shape, _number("band", self.config.band)]


def _number(name: str, value: int) -> Argument:
    return Argument(name, {f"u32 {name}": uint32(value)})
