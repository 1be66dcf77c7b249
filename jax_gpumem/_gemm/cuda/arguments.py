"""The arguments that describe a stack of matrices to a GEMM kernel."""

import math

import jax.numpy as jnp

from jax_gpumem._core.contraction import nominal
from jax_gpumem._cuda.entry_point import Argument, braced, grid_constant, pointer, u64
from jax_gpumem._cuda.launch import TiledTensorMap
from jax_gpumem._gemm.arrangement import MAX_BATCH_RANK, Arrangement, Stack
from jax_gpumem._gemm.budget import CHUNK_ROWS, ROW_BYTES


def batch_axes(problem: Arrangement, stack: Stack) -> int:
    """A bit for each of the batch axes that the stack has."""
    return sum(1 << i for i, run in enumerate(problem.batch) if run in stack.runs)


def strided_matrices(name: str, buffer: int, problem: Arrangement, stack: Stack) -> Argument:
    strides = {
        run: math.prod(stack.shape[axis + 1 :]) * stack.dtype.itemsize
        for axis, run in enumerate(stack.runs)
    }
    # An epilogue's operand may lack an axis of the matrix. The other then gives this stride.
    rows = next((stride for run, stride in strides.items() if run not in problem.batch), 0)
    batch = [strides.get(run, 0) for run in problem.batch]
    batch += [0] * (MAX_BATCH_RANK - len(batch))
    return braced(
        pointer("void", name, buffer),
        u64(f"{name}_rows", rows),
        braced(*(u64(f"{name}_batch{i}", x) for i, x in enumerate(batch))),
    )


def tensor_map(
    name: str, buffer: int, problem: Arrangement, stack: Stack, box_rows: int, multiplied: bool
) -> Argument:
    matrix = [run for run in reversed(stack.runs) if run not in problem.batch]
    batch = [run for run in problem.batch if run in stack.runs]
    recipe = TiledTensorMap(
        buffer=buffer,
        axes=tuple(map(stack.runs.index, matrix + batch)),
        box=(ROW_BYTES // stack.dtype.itemsize, box_rows, *(1 for _ in batch)),
        swizzle_bytes=ROW_BYTES,
        l2_promotion_bytes=_l2_promotion_bytes(problem, stack),
        # The tensor cores would truncate, which doubles the error and biases it.
        round_to_tf32=multiplied and stack.dtype == jnp.float32,
    )
    return grid_constant("TensorMap", name, recipe)


def global_array(
    name: str, buffer: int, problem: Arrangement, stack: Stack, by_tma: bool, by_threads: bool
) -> Argument:
    """A `GlobalArray`: a tensor map for TMA, strides for threads, or both."""
    where = buffer, problem, stack
    if not by_tma:
        return braced(Argument("nullptr", {}), strided_matrices(name, *where))
    mapped = tensor_map(name, *where, CHUNK_ROWS, multiplied=False)._replace(expression=f"&{name}")
    return braced(mapped, strided_matrices(f"{name}_data", *where) if by_threads else braced())


def _l2_promotion_bytes(problem: Arrangement, stack: Stack) -> int:
    """256 bytes prefetch a K-major array's next block. For other arrays, 128 measure faster."""
    row_bytes = nominal(stack.shape[-1]) * stack.dtype.itemsize
    return 256 if problem.is_k_major(stack) and row_bytes % ROW_BYTES == 0 else 128
