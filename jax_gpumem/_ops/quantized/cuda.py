"""The split kernel, with the operands and the main loop of ffi/kernels/quantized/."""

import dataclasses
import math

import jax

from jax_gpumem._cuda.entry_point import (
    Argument,
    EntryPoint,
    braced,
    grid_constant,
    pointer,
    u32,
)
from jax_gpumem._cuda.launch import TiledTensorMap
from jax_gpumem._cuda.type_names import DTYPE_NAMES
from jax_gpumem._gemm.budget import ROW_BYTES
from jax_gpumem._gemm.cuda import arguments
from jax_gpumem._gemm.cuda.kernel import A, B, Gemm, Members, Part
from jax_gpumem._ops.quantized import planner
from jax_gpumem._ops.quantized.formats import FORMATS, bits_in, packed
from jax_gpumem._ops.quantized.product import BLOCK_K, QuantizedArrangement, Strip

_NOTHING = Argument("{}", {})
_WGMMA_LOOP = Part("quantized/quantized_main_loop.cuh", "QuantizedMainLoop<Config>")
_FEW_ROWS_LOOP = Part("quantized/few_rows_main_loop.cuh", "FewRowsMainLoop<Config>")


class QuantizedGemm(Gemm):
    """Its inputs are the primitive's operands, and then the epilogue's."""

    problem: QuantizedArrangement
    header, template = "gemm/hopper_split_gemm.cuh", "HopperSplitGemm"

    def run(self, *inputs: jax.Array) -> list[jax.Array]:
        x, values, *rest = inputs
        strips = list(map(Strip.prepared, self.problem.strips, rest))
        stacks = (array.reshape(-1, *array.shape[-2:]) for array in (packed(values), *strips))
        return super().run(x, *stacks, *rest[len(strips) :])

    @property
    def name(self) -> str:
        problem, config = self.problem, self.config
        types = "_".join(FORMATS[x.dtype] for x in (problem.a, problem.b, problem.c))
        order = "nt" if self._is_k_major(B) else "nn"
        variant = "_ragged" * bool(problem.groups) + "_fused" * bool(self.fusion)
        return f"gpumem_quantized_{types}_{order}_{config.tile_m}x{config.tile_n}{variant}".lower()

    def _entry_point(self) -> EntryPoint:
        ctas = planner.ctas_per_sm(self.problem, self.config)
        return dataclasses.replace(super()._entry_point(), min_blocks=ctas)

    @property
    def _clusters(self) -> int:
        return planner.clusters(self.problem, self.config)

    @property
    def _input_count(self) -> int:
        return 2 + len(self.problem.strips) + bool(self.problem.groups)

    @property
    def _consumers(self) -> int:
        return planner.WARPGROUPS

    @property
    def _threads(self) -> int:
        return 128 * self._consumers + 32

    @property
    def _shared_bytes(self) -> int:
        return planner.shared_bytes(self.problem, self.config)

    def _members(self) -> Members:
        problem, config = self.problem, self.config
        members: Members = {
            "kOperandType": f"Dtype::{DTYPE_NAMES[problem.a.dtype.name]}",
            "kResultType": f"Dtype::{DTYPE_NAMES[problem.c.dtype.name]}",
            "kResultAlignment": self._result_alignment,
            "kValues": f"Format::{FORMATS[problem.b.dtype]}",
            "kHasOneScale": problem.scales is None or problem.scales.group is None,
            "kRagged": bool(problem.groups),
            # The weights are the tensor cores' A.
            "kTransposed": True,
            "kTileM": config.tile_n,
            "kTileN": config.tile_m,
            "kOrderA": "Major::K" if self._is_k_major(B) else "Major::MN",
            "kEvictionA": f"CacheEviction::EVICT_{'FIRST' if config.eviction_hint else 'NORMAL'}",
            "kStages": planner.stages(problem, config),
            "kKGroupSize": 1,
            "kConsumers": self._consumers,
            "kPingPong": False,
            "kFused": self.fusion is not None,
            "kProducts": 1,
            "kThreads": self._threads,
            "kSharedBytes": self._shared_bytes,
            "Cluster": Part("gpumem/cluster.cuh", "ClusterLayer<1, 1>"),
            "Operands": Part("quantized/quantized_operands.cuh", "QuantizedOperands<Config>"),
            "MainLoop": _FEW_ROWS_LOOP if planner.has_few_rows(config) else _WGMMA_LOOP,
        }
        for name, strip in ("Scale", problem.scales), ("Zero", problem.zeros):
            members[f"k{name}s"] = f"Format::{FORMATS[strip.dtype] if strip else 'NONE'}"
            members[f"k{name}Rows"] = strip.rows_in_stage if strip else 1
        return members

    def _arguments(self) -> list[Argument]:
        problem, config = self.problem, self.config
        scales = self._strip("scales", B + 1, problem.scales)
        zeros = self._strip("zeros", B + len(problem.strips), problem.zeros)
        sizes = (
            u32("columns", problem.n.size),
            u32("rows", problem.m.size),
            u32("k", problem.k.size),
        )
        groups = _NOTHING
        if problem.groups:
            each = pointer("const i32", "group_sizes", self._input_count - 1)
            groups = braced(each, u32("groups", problem.groups), sizes[1])
        return [
            braced(self._values(), scales, zeros),
            arguments.tensor_map("x", A, problem, problem.a, config.tile_m, multiplied=False),
            self._destination(by_tma=False),
            braced(braced(*sizes, _NOTHING), groups),
            u32("band", config.band),
            self._split_stride(),
            u32("layers", config.cluster_k),
        ]

    def _values(self) -> Argument:
        along, rows = self.config.tile_n, BLOCK_K
        if self._is_k_major(B):
            along, rows = rows, along
        row_bytes = min(along * bits_in(self.problem.b.dtype) // 8, ROW_BYTES)
        # Along K, the bytes that follow are the same CTA's. Along N, they are another's.
        prefetched = 256 if self._is_k_major(B) else row_bytes
        recipe = TiledTensorMap(
            B,
            (2, 1, 0),
            (row_bytes, rows, 1),
            swizzle_bytes=row_bytes,
            l2_promotion_bytes=prefetched,
        )
        return grid_constant("TensorMap", "values", recipe)

    def _strip(self, name: str, buffer: int, strip: Strip | None) -> Argument:
        if strip is None:
            return _NOTHING
        width = self.config.tile_n // math.ceil(8 / bits_in(strip.dtype))
        recipe = TiledTensorMap(buffer, (2, 1, 0), (width, strip.rows_in_stage, 1))
        blocks = math.ceil((strip.group or self.problem.k.size) / BLOCK_K)
        address = grid_constant("TensorMap", name, recipe)._replace(expression=f"&{name}")
        return braced(address, u32(f"{name}_blocks", blocks))
