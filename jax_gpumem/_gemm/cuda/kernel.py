"""What the GEMM kernels share on the host: a `Config`, an entry point, and the launch."""

import abc
import dataclasses
import math
import textwrap
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jax_gpumem._card import Card
from jax_gpumem._cuda.entry_point import Argument, EntryPoint, braced, parameter, u32, u64
from jax_gpumem._cuda.launch import Dimension, Launch
from jax_gpumem._cuda.type_names import DTYPE_NAMES
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import budget, config_rules
from jax_gpumem._gemm.arrangement import MAX_BATCH_RANK, TMA_GRANULE, Arrangement, Run, Stack
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.cuda import arguments, fused
from jax_gpumem._gemm.fusion import Fusion, as_one_product

A, B, C = range(3)


class Part(NamedTuple):
    """A C++ type that plugs into the kernel through its `Config`."""

    header: str
    type: str


Members = dict[str, str | int | Part]


class TiledOperand(NamedTuple):
    buffer: int
    run: Run
    """The axis that the result keeps."""
    tile: int
    cluster: int
    """How many CTAs a cluster has along that axis."""


@dataclasses.dataclass(frozen=True)
class Gemm(abc.ABC):
    """A kernel for one arrangement."""

    problem: Arrangement
    config: GemmConfig
    card: Card
    fusion: Fusion | None = None
    tma_operands: int = 0
    """How many of the epilogue's whole matrices have buffers in shared memory."""

    header: ClassVar[str]
    template: ClassVar[str]
    """The class that `header` defines."""

    def __post_init__(self) -> None:
        """A kernel that takes more than the others overrides this."""
        if self.config.stream_k > 1:
            raise Obstacle("only dense products of 16 bits or more, on Hopper, take stream_k")
        if self.config.tile_n in config_rules.FINE_WIDTHS:
            raise Obstacle(
                "only dense products of 16 bits or more, on Hopper, take a tile_n of"
                f" {self.config.tile_n}, which is no multiple of 32"
            )
        if budget.has_fine_height(self.config):
            raise Obstacle(
                "only dense products of 16 bits or more, on Hopper, take a tile_m of"
                f" {self.config.tile_m}, which is no power of two"
            )

    @abc.abstractmethod
    def _arguments(self) -> list[Argument]: ...

    def run(self, *inputs: jax.Array) -> list[jax.Array]:
        """One launch, whose results may be partial sums."""
        aliases = self._fused_arrays.aliases if self._fused_arrays else None
        launch, workspace = self.launch(), self._workspace_bytes
        return launch(inputs, self._results, workspace_bytes=workspace, aliases=aliases)

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        """What the kernel writes: `c`, or a stack of its partial sums."""
        c, parts = self.problem.c, self.config.split_k
        if parts == 1:
            return jax.ShapeDtypeStruct(c.shape, c.dtype)
        return jax.ShapeDtypeStruct((parts, *c.shape), jnp.float32)

    @property
    def name(self) -> str:
        """The kernel's name in profilers."""
        problem, config = self.problem, self.config
        order = "n" if problem.is_k_major(problem.a) else "t"
        order += "t" if problem.is_k_major(problem.b) else "n"
        variant = "_split" * budget.is_split(config)
        variant += "_ping_pong" * config.ping_pong + "_mma_sync" * config.mma_sync
        variant += "_stream_k" * (config.stream_k > 1)
        variant += ("_gated" if self._products > 1 else "_fused") * bool(self.fusion)
        variant += "_reducing" * bool(self.fusion and self.fusion.reductions)
        return (
            f"gpumem_gemm_{DTYPE_NAMES[problem.a.dtype.name]}"
            f"_{DTYPE_NAMES[self.result.dtype.name]}_{order}"
            f"_{config.tile_m}x{config.tile_n}_{config.cluster_m}x{config.cluster_n}{variant}"
        ).lower()

    def source(self) -> str:
        """The source has no size in it but the result's alignment, so it serves many shapes."""
        return self._entry_point().source()

    def launch(self) -> Launch:
        cluster_size = budget.cluster_size(self.config)
        return self._entry_point().launch(
            self.card.arch,
            grid=(self._clusters * cluster_size, self.config.split_k, 1),
            cluster=(cluster_size, 1, 1),
            shared_bytes=self._shared_bytes,
            persistent=self._is_persistent,
        )

    def _entry_point(self) -> EntryPoint:
        members = self._members()
        parts = {name: x for name, x in members.items() if isinstance(x, Part)}
        headers = [self.header, *(part.header for part in parts.values())]
        lines = [
            f"static constexpr auto {name} = {_literal(x)};"
            for name, x in members.items()
            if not isinstance(x, Part)
        ]
        if self._fused_arrays:
            headers.append(fused.HEADER)
            lines.append(self._fused_arrays.members())
        lines += [f"using {name} = {part.type};" for name, part in parts.items()]
        body = textwrap.indent("\n".join(lines), "  ")
        return EntryPoint(
            name=self.name,
            headers=headers,
            definitions=f"struct Config {{\n{body}\n}};\nusing Kernel = {self.template}<Config>;\n",
            arguments=self._arguments(),
            threads=self._threads,
            min_blocks=1,
        )

    @property
    def _results(self) -> list[jax.ShapeDtypeStruct]:
        if (arrays := self._fused_arrays) is None:
            return [self.result]
        partials = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays.partials)
        return [*[self.result] * arrays.fusion.stored, *partials]

    @property
    def _workspace_bytes(self) -> int:
        return 0

    @property
    def _is_persistent(self) -> bool:
        """Whether the launcher may cut the grid to what the card holds at once."""
        return False

    @property
    def _clusters(self) -> int:
        return budget.blocks(as_one_product(self.problem, self._products), self.config)

    @property
    def _products(self) -> int:
        return self.fusion.expression.products if self.fusion else 1

    @property
    def _input_count(self) -> int:
        """How many buffers come before the epilogue's operands, or else before the result."""
        return 1 + self._products

    @property
    def _fused_arrays(self) -> fused.FusedArrays | None:
        if self.fusion is None:
            return None
        return fused.FusedArrays(
            self.problem, self.config, self.fusion, self._input_count, self.tma_operands
        )

    @property
    def _threads(self) -> int:
        return budget.threads(self.config)

    @property
    def _shared_bytes(self) -> int:
        k_major = (self._is_k_major(A), self._is_k_major(B))
        matrices = budget.matrix_buffer_bytes(self.config, self.card, self.tma_operands)
        return budget.shared_bytes(self.config, self.card, k_major) + matrices

    @property
    def _operands(self) -> tuple[TiledOperand, TiledOperand]:
        """The operands in the order in which the tensor cores take them."""
        a = TiledOperand(A, self.problem.m, self.config.tile_m, self.config.cluster_m)
        b = TiledOperand(B, self.problem.n, self.config.tile_n, self.config.cluster_n)
        return (b, a) if budget.swaps_operands(self.config) else (a, b)

    @property
    def _result_alignment(self) -> int:
        if self.problem.is_symbolic:
            return TMA_GRANULE.row_bytes
        return math.gcd(self.result.shape[-1] * self.result.dtype.itemsize, TMA_GRANULE.row_bytes)

    def _stack(self, buffer: int) -> Stack:
        return (self.problem.a, self.problem.b, self.problem.c)[buffer]

    def _is_k_major(self, buffer: int) -> bool:
        return self.problem.is_k_major(self._stack(buffer))

    def _eviction(self, buffer: int) -> str:
        largest = max((A, B, C), key=lambda x: self._stack(x).nbytes)
        hinted = self.config.eviction_hint and buffer == largest
        return f"CacheEviction::EVICT_{'FIRST' if hinted else 'NORMAL'}"

    def _members(self) -> Members:
        """The constants and parts in `Config`. gemm/parts.cuh says what each part must do."""
        members: Members = {
            "kOperandType": f"Dtype::{DTYPE_NAMES[self.problem.a.dtype.name]}",
            "kOperandTypeB": f"Dtype::{DTYPE_NAMES[self.problem.b.dtype.name]}",
            "kResultType": f"Dtype::{DTYPE_NAMES[self.result.dtype.name]}",
            "kResultAlignment": self._result_alignment,
            "kBatchRank": len(self.problem.batch),
            "kStages": self.config.stages or 0,
            "kFused": self.fusion is not None,
            "kProducts": self._products,
            # The kernel computes these too, and fails to compile if the host disagrees.
            "kThreads": self._threads,
            "kSharedBytes": self._shared_bytes,
        }
        for side, axis, operand in zip("AB", "MN", self._operands, strict=True):
            members |= {
                f"kTile{axis}": operand.tile,
                f"kOrder{side}": "Major::K" if self._is_k_major(operand.buffer) else "Major::MN",
                f"kEviction{side}": self._eviction(operand.buffer),
            }
        return members

    def _shape_and_band(self) -> list[Argument]:
        def size(name: str, buffer: int, run: Run) -> Argument:
            axis = self._stack(buffer).runs.index(run)
            if buffer == C and self.fusion and not self.fusion.stored:
                return u32(name, run.size)
            if buffer == C:
                axis += self.config.split_k > 1
                buffer = self._input_count + (len(self.fusion.operands) if self.fusion else 0)
            return parameter("u32", name, Dimension(buffer, axis))

        m, n = (size(name, C, x.run) for name, x in zip("mn", self._operands, strict=True))
        # Only a K-major operand is padded along K.
        k = size("k", B if self._is_k_major(A) else A, self.problem.k)
        batch = [size(f"batch{i}", C, run) for i, run in enumerate(self.problem.batch)]
        batch += [u32(f"batch{i}", 1) for i in range(len(batch), MAX_BATCH_RANK)]
        return [braced(m, n, k, braced(*batch)), u32("band", self.config.band)]

    def _strided_matrices(self, buffer: int) -> Argument:
        return arguments.strided_matrices("ab"[buffer], buffer, self.problem, self._stack(buffer))

    def _destination(self, by_tma: bool, by_threads: bool = False) -> Argument:
        """The kernel's `c`. `by_threads` is for a store that uses plain stores as well as TMA."""
        if self._fused_arrays:
            return self._fused_arrays.argument(by_tma, by_threads)
        c = dataclasses.replace(self.problem.c, dtype=self.result.dtype)
        where = "c", self._input_count, self.problem, c
        if by_threads:
            return arguments.global_array(*where, by_tma, by_threads)
        if by_tma:
            return arguments.tensor_map(*where, budget.CHUNK_ROWS, multiplied=False)
        return arguments.strided_matrices(*where)

    def _split_stride(self) -> Argument:
        stride = math.prod(self.problem.c.shape) * self.result.dtype.itemsize
        return u64("split_stride", stride)


def _literal(value: str | int) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return value if isinstance(value, str) else f"{value}U"
