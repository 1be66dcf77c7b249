"""Views any contraction as a stack of matrix products that TMA can address, copying the least.

Neighbouring axes that stay together in all three arrays merge into a *run*. One run becomes each
of M, N and K, and up to three more become batch axes, which either operand may lack. Tensor maps
take the runs in any order, as long as the contiguous one is an axis of the matrix. An array that
cannot be viewed so is transposed first. Each matrix is padded to whole granules.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax_gpumem._core.contraction import Contraction, Labels, Size, nominal

MAX_BATCH_RANK = 3
LINE_BYTES = 128
LONG_ROW_BYTES = 2 * LINE_BYTES
# Labels of size 1 that stand in for an M, N or K that the contraction lacks.
_UNIT_M, _UNIT_N, _UNIT_K = -1, -2, -3


class Granule(NamedTuple):
    """The smallest piece of a matrix that a kernel can address."""

    rows: int
    row_bytes: int


TMA_GRANULE = Granule(rows=1, row_bytes=16)
# Mosaic GPU's tensor maps address a swizzled array in these.
SWIZZLE_ATOM = Granule(rows=8, row_bytes=128)


@dataclasses.dataclass(frozen=True)
class Run:
    labels: Labels
    size: Size


@dataclasses.dataclass(frozen=True)
class Stack:
    """One of the kernel's three buffers."""

    runs: tuple[Run, ...]
    """Its axes, outermost first."""
    dtype: np.dtype
    transposed: bool
    """Whether the array is stored in another order than this."""
    padding: tuple[Size, ...]
    """The zeros appended to each axis."""

    def unpadded(self) -> "Stack":
        return dataclasses.replace(self, padding=(0,) * len(self.runs))

    @property
    def unpadded_shape(self) -> tuple[Size, ...]:
        return tuple(run.size for run in self.runs)

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(run.size + zeros for run, zeros in zip(self.runs, self.padding, strict=True))

    @property
    def nbytes(self) -> int:
        return math.prod(map(nominal, self.shape)) * self.dtype.itemsize

    @property
    def padded(self) -> bool:
        return any(zeros != 0 for zeros in self.padding)

    @property
    def copied(self) -> bool:
        return self.transposed or self.padded


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """c[batch, m, n] = sum over k of a[batch, m, k] * b[batch, k, n], with n contiguous in c."""

    swapped: bool
    """Whether `a` is the contraction's right operand."""
    a: Stack
    b: Stack
    c: Stack
    m: Run
    n: Run
    k: Run
    batch: tuple[Run, ...]
    """The batch axes, innermost first."""

    @property
    def copied_bytes(self) -> float:
        """The cost of the copies. Transposed bytes count extra, so that padding is preferred."""
        copies = (stack for stack in (self.a, self.b, self.c) if stack.copied)
        return sum(stack.nbytes * (1.5 if stack.transposed else 1) for stack in copies)

    @property
    def batch_size(self) -> int:
        return math.prod(nominal(run.size) for run in self.batch)

    @property
    def is_symbolic(self) -> bool:
        """Whether some size is unknown until the launch."""
        return not all(isinstance(run.size, int) for run in (self.k, *self.c.runs))

    @property
    def has_unaligned_rows(self) -> bool:
        rows = (stack.runs[-1].size * stack.dtype.itemsize for stack in (self.a, self.b, self.c))
        return any(row % TMA_GRANULE.row_bytes != 0 for row in rows)

    @property
    def has_unaligned_weights(self) -> bool:
        """Whether a kernel reads rows of `b` that would otherwise have been padded."""
        return self.b.shape[-1] * self.b.dtype.itemsize % TMA_GRANULE.row_bytes != 0

    def with_result_unpadded(self) -> "Arrangement":
        """Drops the result's padding, for a kernel that can store rows of any length."""
        return dataclasses.replace(self, c=self.c.unpadded())

    def is_k_major(self, operand: Stack) -> bool:
        return operand.runs[-1] == self.k


def arrange(
    stored: Contraction,
    sizes: Mapping[int, Size],
    operand_dtype: np.dtype,
    result_dtype: np.dtype,
    granule: Granule = TMA_GRANULE,
    apart: Sequence[Labels] = (),
) -> Arrangement:
    """Arranges a contraction that has no empty axis. `stored` lists axes in their memory order.

    If the kernel has axes enough, no run lies only in part within one of `apart`.
    """
    stored = _with_one_of_each_kind(stored, sizes)
    sizes = {**sizes, _UNIT_M: 1, _UNIT_N: 1, _UNIT_K: 1}
    candidates = [
        _view(stored, _reordered(stored, moved), sizes, operand_dtype, result_dtype, granule, kept)
        for kept in ([apart, ()] if apart else [()])
        for moved in itertools.product((False, True), repeat=3)
    ]
    # The last candidate, with all three arrays reordered, always exists.
    return min(filter(None, candidates), key=lambda arrangement: arrangement.copied_bytes)


def _with_one_of_each_kind(stored: Contraction, sizes: Mapping[int, Size]) -> Contraction:
    """Drops the axes of size 1, then adds one, outermost, for any of M, N and K that is missing."""
    real = Contraction(
        *(tuple(x for x in labels if sizes[x] != 1) for labels in dataclasses.astuple(stored))
    )
    m = () if real.lhs_free else (_UNIT_M,)
    n = () if real.rhs_free else (_UNIT_N,)
    k = () if real.contracted else (_UNIT_K,)
    return Contraction(m + k + real.lhs, n + k + real.rhs, m + n + real.out)


def _reordered(stored: Contraction, moved: tuple[bool, ...]) -> Contraction:
    """Puts the `moved` arrays in the kernel's plainest order: [B, M, K], [B, N, K], [B, M, N]."""
    arrays = dataclasses.astuple(stored)
    # Axes of one kind merge only if every array has them in one order; those that stay decide it.
    precedence = [x for i in sorted(range(3), key=lambda i: moved[i]) for x in arrays[i]]
    batch, m, n, k = (
        tuple(sorted(kind, key=precedence.index))
        for kind in (stored.batch, stored.lhs_free, stored.rhs_free, stored.contracted)
    )
    plain = (batch + m + k, batch + n + k, batch + m + n)
    return Contraction(*(plain[i] if moved[i] else arrays[i] for i in range(3)))


def _runs(
    labels: Labels, order: Contraction, sizes: Mapping[int, Size], apart: Sequence[Labels]
) -> tuple[Run, ...]:
    def stay_together(first: int, second: int) -> bool:
        return all((first in x) == (second in x) for x in apart) and all(
            (first, second) in itertools.pairwise(array)
            for array in dataclasses.astuple(order)
            if first in array or second in array
        )

    groups = [[labels[0]]]
    for previous, label in itertools.pairwise(labels):
        if not stay_together(previous, label):
            groups.append([])
        groups[-1].append(label)
    return tuple(Run(tuple(group), math.prod(sizes[x] for x in group)) for group in groups)


def _view(
    stored: Contraction,
    order: Contraction,
    sizes: Mapping[int, Size],
    operand_dtype: np.dtype,
    result_dtype: np.dtype,
    granule: Granule,
    apart: Sequence[Labels],
) -> Arrangement | None:
    """The arrangement with the arrays in `order`, or None if the kernel cannot address them so."""
    swapped = order.out[-1] in order.lhs_free
    if swapped:
        stored, order = stored.swapped(), order.swapped()

    a, b, c = (_runs(labels, order, sizes, apart) for labels in dataclasses.astuple(order))
    n = c[-1]
    rows = [run for run in a if run not in b]
    m = a[-1] if a[-1] in rows else max(rows, key=lambda run: nominal(run.size))
    k, *more_contracted = (run for run in a if run not in c)
    batch = tuple(run for run in reversed(c) if run not in (m, n))
    # wgmma transposes only 16-bit operands.
    a_ends, b_ends = ((k, m), (k, n)) if operand_dtype.itemsize == 2 else ((k,), (k,))
    if (
        n in a
        or more_contracted
        or len(batch) > MAX_BATCH_RANK
        or a[-1] not in a_ends
        or b[-1] not in b_ends
    ):
        return None

    def stack(runs: tuple[Run, ...], present: Labels, dtype: np.dtype) -> Stack:
        wanted = [label for run in runs for label in run.labels]
        transposed = [x for x in wanted if x >= 0] != [x for x in present if x >= 0]
        return Stack(runs, dtype, transposed, padding(runs, batch, dtype, granule))

    return Arrangement(
        swapped,
        stack(a, stored.lhs, operand_dtype),
        stack(b, stored.rhs, operand_dtype),
        stack(c, stored.out, result_dtype),
        *(m, n, k, batch),
    )


def padding(
    runs: Sequence[Run], batch: Sequence[Run], dtype: np.dtype, granule: Granule
) -> tuple[Size, ...]:
    """The zeros to append to each axis, so that each matrix of a stack is whole granules."""
    steps = [1 if run in batch else granule.rows for run in runs[:-1]]
    steps.append(_row_step(runs[-1].size * dtype.itemsize, granule) // dtype.itemsize)
    return tuple(-run.size % step for run, step in zip(runs, steps, strict=True))


def _row_step(row_bytes: Size, granule: Granule) -> int:
    """A long row that is padded at all is padded to cache lines, which TMA reads much faster."""
    is_long = isinstance(row_bytes, int) and row_bytes > LONG_ROW_BYTES
    return LINE_BYTES if is_long and row_bytes % granule.row_bytes else granule.row_bytes
