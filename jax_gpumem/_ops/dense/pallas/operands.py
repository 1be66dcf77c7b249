"""Brings an epilogue's operands into registers, a chunk of the result at a time.

A whole matrix comes by TMA, which clips it, through a buffer of one chunk. Rows, columns and
scalars are loaded straight from global memory.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_gpumem._gemm.arrangement import SWIZZLE_ATOM, Arrangement, Stack
from jax_gpumem._ops.dense.pallas.evaluate import widened
from jax_gpumem.pallas._shared_memory import Chunk, Ref, swizzled_by


@dataclasses.dataclass(frozen=True)
class Operands:
    """What is known of an epilogue's operands outside the kernel."""

    problem: Arrangement
    stacks: tuple[Stack, ...]
    consumers: int
    chunk_shape: tuple[int, int]
    row_step: int
    """The first row of each chunk is a multiple of this number."""

    @property
    def shared_bytes(self) -> int:
        elements = self.consumers * math.prod(self.chunk_shape)
        return sum(elements * stack.dtype.itemsize for stack in self._matrices)

    @property
    def scratch(self) -> tuple[Any, ...]:
        """A barrier and the buffers, of which each consumer has its own."""
        if not self._matrices:
            return ()

        def buffer(dtype: np.dtype) -> Any:
            row_bytes = min(SWIZZLE_ATOM.row_bytes, self.chunk_shape[1] * dtype.itemsize)
            return swizzled_by(row_bytes, (self.consumers, *self.chunk_shape), dtype)

        full = plgpu.Barrier(num_arrivals=len(self._matrices), num_barriers=self.consumers)
        return full, *(buffer(_stored(stack.dtype)) for stack in self._matrices)

    def reader(
        self, refs: Sequence[Ref], scratch: Sequence[Ref], consumer: jax.Array, batch: Sequence[Any]
    ) -> "Reader":
        """The `Reader` of one consumer, for one matrix of the batch."""
        index = dict(zip(self.problem.batch[::-1], batch, strict=True))
        views = []
        for stack, ref in zip(self.stacks, refs, strict=True):
            axes = self._axes(stack)
            runs = stack.runs if len(axes) == 2 else [x for x in stack.runs if x in index]
            views.append((axes, ref.at[tuple(index.get(run, slice(None)) for run in runs)]))
        return Reader(views, [ref.at[consumer] for ref in scratch])

    @property
    def _matrices(self) -> list[Stack]:
        return [stack for stack in self.stacks if len(self._axes(stack)) == 2]

    def _axes(self, stack: Stack) -> tuple[int, ...]:
        """The axes of a chunk along which an operand varies."""
        return tuple(i for i, x in enumerate((self.problem.m, self.problem.n)) if x in stack.runs)

    def prepared(self, stack: Stack, array: jax.Array) -> jax.Array:
        """Converts an operand for the kernel. All but matrices become [*batch, elements]."""
        array = lax.convert_element_type(array, _stored(stack.dtype))
        match self._axes(stack):
            case ():
                return array[..., None]
            case (0,):
                # Nothing clips its loads, so it has to reach the end of the last chunk.
                array = jnp.moveaxis(array, stack.runs.index(self.problem.m), -1)
                zeros = -array.shape[-1] % self.row_step + self.chunk_shape[0] - self.row_step
                return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, zeros)])
        return array


@dataclasses.dataclass(frozen=True)
class Reader:
    """Each `fetch` is followed by one `read` of the same chunk, which lies inside the result."""

    views: Sequence[tuple[tuple[int, ...], Ref]]
    """For each operand, the axes along which it varies, and its elements."""
    scratch: Sequence[Ref]

    def fetch(self, chunk: Chunk, shape: Sequence[int | jax.Array]) -> None:
        """Starts the loads of the matrices, unless the chunk is outside a result of this shape."""
        if not self.scratch:
            return
        full, *buffers = self.scratch

        @pl.when(chunk.is_inside(shape))
        def _() -> None:
            matrices = (ref for axes, ref in self.views if len(axes) == 2)
            for matrix, buffer in zip(matrices, buffers, strict=True):
                plgpu.copy_gmem_to_smem(matrix.at[chunk.window], buffer, full)

    def read(self, chunk: Chunk) -> list[jax.Array]:
        """Each operand, `widened` and of the chunk's shape. It frees the buffers."""
        buffers = iter(self.scratch[1:])
        if self.scratch:
            plgpu.barrier_wait(self.scratch[0])
        values = []
        for axes, ref in self.views:
            if len(axes) == 2:
                value = plgpu.load(next(buffers), optimized=False)
            elif axes:
                value = plgpu.load(ref.at[chunk.window[axes[0]]], optimized=False)
            else:
                value = ref[0]
            values.append(lax.broadcast_in_dim(widened(value), chunk.shape, axes))
        if self.scratch:
            # These reads must come before TMA's next writes.
            plgpu.commit_smem()
        return values


def _stored(dtype: np.dtype) -> np.dtype:
    """Mosaic's booleans are single bits, which it cannot load."""
    return np.dtype(np.int8) if dtype == np.bool_ else dtype
