"""The arguments of a GEMM's `run`. Its source and its launch are both made from these."""

import math
import struct
from typing import NamedTuple

import jax.numpy as jnp

from jax_gpumem._cuda.launch import Bytes, Parameter, Pointer, TiledTensorMap, uint32
from jax_gpumem._gemm.arrangement import MAX_BATCH_RANK, Arrangement, Stack, nominal
from jax_gpumem._gemm.budget import CHUNK_ROWS, ROW_BYTES


class Argument(NamedTuple):
    expression: str
    parameters: dict[str, Parameter]
    """The entry point's parameters that it is made of, by their declarations."""


def braced(*parts: Argument) -> Argument:
    parameters = {key: value for part in parts for key, value in part.parameters.items()}
    return Argument("{" + ", ".join(part.expression for part in parts) + "}", parameters)


def uint64(name: str, value: int) -> Argument:
    return Argument(name, {f"u64 {name}": Bytes(struct.pack("Q", value))})


def batch_axes(problem: Arrangement, stack: Stack) -> int:
    return sum(1 << i for i, run in enumerate(problem.batch) if run in stack.runs)


def strided_matrices(name: str, buffer: int, problem: Arrangement, stack: Stack) -> Argument:
    strides = {
        run: math.prod(stack.shape[axis + 1 :]) * stack.dtype.itemsize
        for axis, run in enumerate(stack.runs)
    }
    # An epilogue's operand may lack an axis of the matrix. With one, its stride serves a column.
    rows = next((stride for run, stride in strides.items() if run not in problem.batch), 0)
    batch = [strides.get(run, 0) for run in problem.batch]
    batch += [0] * (MAX_BATCH_RANK - len(batch))
    return braced(
        Argument(name, {f"void* {name}": Pointer(buffer)}),
        uint64(f"{name}_rows", rows),
        braced(*(uint64(f"{name}_batch{i}", x) for i, x in enumerate(batch))),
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
    return Argument(name, {f"const __grid_constant__ TensorMap {name}": recipe})


def global_array(
    name: str, buffer: int, problem: Arrangement, stack: Stack, by_tma: bool, by_threads: bool
) -> Argument:
    """Of ffi/kernels/global_array.cuh. What TMA does not move, threads do."""
    where = buffer, problem, stack
    if not by_tma:
        return braced(Argument("nullptr", {}), strided_matrices(name, *where))
    mapped = tensor_map(name, *where, CHUNK_ROWS, multiplied=False)._replace(expression=f"&{name}")
    return braced(mapped, strided_matrices(f"{name}_data", *where) if by_threads else braced())


def number(name: str, value: int) -> Argument:
    return Argument(name, {f"u32 {name}": uint32(value)})


def _l2_promotion_bytes(problem: Arrangement, stack: Stack) -> int:
    """With 256, a miss also brings the next block of K. Anywhere else that measures slower."""
    row_bytes = nominal(stack.shape[-1]) * stack.dtype.itemsize
    return 256 if problem.is_k_major(stack) and row_bytes % ROW_BYTES == 0 else 128
