"""The kernels of ffi/kernels/movement/sorted_reduce.cuh, which run after XLA's radix sort."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gpumem._cuda.buffer_kernel import BufferKernel, ceil_div, divisor, widest_vector
from jax_gpumem._cuda.type_names import TYPE_NAMES
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.movement.cuda.arithmetic import Arithmetic
from jax_gpumem._ops.movement.indexing import Indexing, RowSizes

_HEADER = "movement/sorted_reduce.cuh"
_THREADS = 128
_FAN_IN = 32
_SEGMENT_WORDS = 4
_WIDE_ROW_BYTES = 512


def check_sizes(sizes: RowSizes) -> None:
    """Positions and keys have 32 bits."""
    for name, count in (("indices", sizes.picks), ("segments", sizes.size)):
        if sizes.batch * count >= 2**31:
            raise Obstacle(f"there are {sizes.batch * count} {name}, which is not below 2^31")


def reduce(
    table: jax.Array | jax.ShapeDtypeStruct,
    indices: jax.Array,
    rows: jax.Array,
    indexing: Indexing,
    arithmetic: Arithmetic,
) -> jax.Array:
    """A `table` that is only a shape starts as zeros."""
    sizes = indexing.sizes(table.shape, indices.shape)
    positions, key_count = sizes.batch * sizes.picks, sizes.batch * sizes.size
    keys = _keys(indices, sizes, indexing.from_end)
    keys, order = lax.sort((keys, lax.iota(np.uint32, positions)), num_keys=1, is_stable=True)
    key_name = TYPE_NAMES[keys.dtype.name]

    row_bytes = sizes.inner * table.dtype.itemsize
    # XLA clears 16-bit arrays at half the memory's speed, so the kernel writes wide rows' zeros.
    writes_zeros = (
        not isinstance(table, jax.Array)
        and table.dtype.itemsize == 2
        and row_bytes % _WIDE_ROW_BYTES == 0
    )
    # Otherwise there is a segment for each index or for each row of the table, whichever are fewer.
    by_position = positions < key_count and not writes_zeros
    if by_position and not isinstance(table, jax.Array):
        table = jnp.zeros(table.shape, table.dtype)
    segment_count = positions if by_position else key_count
    segments = BufferKernel(
        header=_HEADER,
        type=f"FindSegments<{key_name}, {_THREADS}>",
        shape=[positions, key_count, by_position],
        blocks=ceil_div(segment_count, _THREADS),
        threads=_THREADS,
    )(keys, out=jax.ShapeDtypeStruct((segment_count, _SEGMENT_WORDS), np.uint32))

    inner = row_bytes // widest_vector(row_bytes)
    width = row_bytes // inner // arithmetic.element.itemsize
    columns = sizes.outer * inner
    sorted_rows = (
        f"SortedRows<{arithmetic.op_name}, {arithmetic.element_name},"
        f" {TYPE_NAMES[arithmetic.accumulator.name]}, {width}, {_FAN_IN}, {_THREADS}>"
    )

    def fold(type_: str, items: int, level: int = 0) -> BufferKernel:
        counts = items, level, positions, key_count, sizes.outer, sizes.picks
        return BufferKernel(
            header=_HEADER,
            type=type_,
            shape=[*counts, *divisor(sizes.size), *divisor(inner), *divisor(columns)],
            blocks=ceil_div(items * columns, _THREADS),
            threads=_THREADS,
            min_blocks=1 if level else 0,
        )

    levels = _node_counts(positions)
    node_bytes = columns * width * arithmetic.accumulator.itemsize
    tree: jax.Array | jax.ShapeDtypeStruct = jax.ShapeDtypeStruct(
        (sum(levels), node_bytes), np.uint8
    )
    for level, count in enumerate(levels, 1):
        tree = fold(f"FoldNodes<{sorted_rows}, {key_name}>", count, level)(
            rows, keys, order, out=tree
        )
    # With no tree, the kernel reads no node, and any buffer will do.
    nodes = tree if isinstance(tree, jax.Array) else order
    in_place = str(isinstance(table, jax.Array)).lower()
    kernel = fold(f"FoldSegments<{sorted_rows}, {in_place}>", segment_count)
    return kernel(rows, segments, order, nodes, out=table)


def _keys(indices: jax.Array, sizes: RowSizes, from_end: bool) -> jax.Array:
    """`batch * size + index`, or one past the largest of those for a row that is dropped."""
    dropped = sizes.batch * sizes.size
    index = indices.reshape(sizes.batch, sizes.picks)
    if from_end:
        index = jnp.where(index < 0, index + sizes.size, index)
    keys = index.astype(np.int32) + lax.iota(np.int32, sizes.batch)[:, None] * sizes.size
    keys = jnp.where((index >= 0) & (index < sizes.size), keys, dropped)
    # The sort makes a pass for each byte of a key.
    return keys.astype(np.uint16 if dropped < 2**16 else np.uint32).ravel()


def _node_counts(positions: int) -> list[int]:
    count = positions // _FAN_IN
    return [count, *_node_counts(count)] if count else []
