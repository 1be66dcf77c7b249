"""Picks the algorithm and the size of the chunks."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_gpumem._core.kernel_op import Plan
from jax_gpumem._core.op import Site
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import support
from jax_gpumem._ops.dense.api import dot_general
from jax_gpumem._ops.loss import exponentials, kernels, stored_logits
from jax_gpumem._ops.loss.chunks import Chunks
from jax_gpumem._ops.loss.head import GRADIENTS, Head, wide_dtype

# The product that adds to the gradient of `w` needs this depth to hide that array's traffic. The
# forward pass stores only a few numbers for each tile of a row.
_BACKWARD_ROWS, _FORWARD_ROWS = 4096, 16384
# With fewer, the small kernels round the products take as long as XLA's passes.
_FEWEST_LOGITS = 2**24
# The small kernels of a chunk take about 0.1 ms, and products of this many terms about 5.
_LEAST_WORK, _MOST_LOGITS = 2**39, 2**29


@dataclasses.dataclass(frozen=True)
class Problem:
    rows: int
    width: int
    vocabulary: int
    dtype: np.dtype
    head: Head
    gradients: tuple[str, ...]
    weighed: tuple[str, ...]
    """The statistics that have cotangents."""

    @classmethod
    def at(cls, site: Site) -> Self | None:
        """None if a size is 0 or symbolic."""
        (x, w, *_), head = site.operands, site.params["head"]
        if any(jax.export.is_symbolic_dim(size) or size == 0 for size in x.shape + w.shape):
            return None
        gradients = tuple(x for x in site.params["wanted"] if x in GRADIENTS)
        weighed = site.params["cotangents"].names if gradients else ()
        sizes = math.prod(x.shape[:-1]), x.shape[-1], w.shape[head.vocabulary_axis]
        return cls(*sizes, x.dtype, head, gradients, weighed)

    def chunks(self, rows: int, logits: int) -> Chunks:
        """Of that many `rows`, or with a small vocabulary, of that many `logits`."""
        return Chunks.of(self.rows, max(rows, logits // self.vocabulary), self.head.chunk_size)


@dataclasses.dataclass(frozen=True)
class LossConfig:
    """What `autotune` may change in a plan."""

    chunk_size: int

    def __post_init__(self) -> None:
        if type(self.chunk_size) is not int or self.chunk_size < 1:
            raise ValueError(f"chunk_size must be a positive integer; got {self.chunk_size!r}")


def candidates(problem: Problem) -> list[LossConfig]:
    """The planner's chunks, and unless the caller chose those, half and twice as many."""
    planned = _chunks(problem)
    others = [] if problem.head.chunk_size else [-(-planned.size // 2), 2 * planned.size]
    chunks = dict.fromkeys([planned, *(Chunks.of(problem.rows, x, None) for x in others)])
    return [LossConfig(x.size) for x in chunks]


def chunks_in_xla(problem: Problem) -> Chunks:
    """Each chunk passes over the float32 gradient of `w`, which is no larger than its logits."""
    return problem.chunks(max(1024, problem.width), 2**26)


def multiplied_as(problem: Problem) -> np.dtype:
    """The dtype that the kernels would multiply. Raises an `Obstacle` if there is none."""
    dtype = problem.dtype
    return support.operand_dtype(dtype, dtype, wide_dtype(dtype), problem.head.precision)


def plan(problem: Problem, config: LossConfig | None = None) -> Plan:
    """Its function takes a `Work`."""
    function: Callable[..., list[jax.Array]]
    size = config.chunk_size if config else None
    chunks = Chunks.of(problem.rows, size, size) if size else _chunks(problem)
    if not problem.gradients:
        function = kernels.forward
        why, notes = functools.partial(_why_faster, problem), "; it stores no logits"
    elif cause := _why_logits_are_stored(problem):
        dot = functools.partial(dot_general, implementation="cuda")
        function = functools.partial(stored_logits.chunk_by_chunk, dot=dot)
        why = functools.partial(_no_faster, cause)
        notes = f"; in {chunks}, whose logits are stored, because {cause}"
    else:
        function = exponentials.backward
        why, notes = functools.partial(_why_faster, problem), f"; in {chunks}"
    return Plan(functools.partial(function, chunks=chunks), why, config, notes)


def _chunks(problem: Problem) -> Chunks:
    if not problem.gradients:
        return problem.chunks(_FORWARD_ROWS, 2**31)
    if _why_logits_are_stored(problem):
        return chunks_in_xla(problem)
    # Larger chunks, up to half of all the logits, where one would be too brief for its fixed costs.
    wanted = min(_LEAST_WORK // problem.width, _MOST_LOGITS, problem.rows * problem.vocabulary // 2)
    return problem.chunks(_BACKWARD_ROWS, max(2**27, wanted))


def _why_logits_are_stored(problem: Problem) -> str | None:
    for dtype in problem.dtype, multiplied_as(problem):
        if dtype != jnp.bfloat16:
            return f"the operands are {dtype}, not bfloat16"
    if problem.head.soft_cap is not None and "total" in problem.weighed:
        return "label smoothing under a soft cap needs the slope of every logit"
    return None


def _why_faster(problem: Problem) -> str:
    if problem.rows * problem.vocabulary < _FEWEST_LOGITS:
        raise Obstacle("there is nothing to gain on so few logits")
    if problem.gradients and 2 * problem.rows < problem.width:
        raise Obstacle("with so few rows, passes over the weights cost more than those over logits")
    return "it makes no pass over the logits"


def _no_faster(cause: str) -> str:
    raise Obstacle(f"the kernels too would store the logits, because {cause}")
