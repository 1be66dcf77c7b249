"""Random cases of the ops that move, reduce or quantise data."""

import functools

import jax
import numpy as np

import jax_gpumem as gm
from tests.fp8 import reference as fp8
from tests.helpers import BF16, F16, F32
from tests.movement.data import indices_around, random_bits, reduced_at
from tests.soak.drawing import Case

_ANY_DTYPE = np.int8, np.uint16, BF16, F16, F32, np.int32


def _bits(draw, shape, dtype):
    """Any but those of NaN, which is the poison."""
    array = random_bits(shape, dtype, draw.seed())
    with np.errstate(invalid="ignore"):
        array[array != array] = 1
    return array


def copy(draw):
    draw.allow_pallas(0.3)
    x = _bits(draw, (draw.size(900), draw.size(900)), draw.pick(*_ANY_DTYPE))
    return Case("", gm.copy, (x,), lambda: [x])


def transpose(draw):
    draw.allow_pallas(0.15)
    rank = draw.pick(2, 3, 3, 4)
    axes = tuple(range(rank))
    while axes == tuple(range(rank)):
        axes = tuple(draw.kernel.sample(axes, rank))
    shape = [draw.row({2: 1200, 3: 120, 4: 32}[rank]) for _ in axes]
    x = _bits(draw, shape, draw.pick(*_ANY_DTYPE))
    return Case(str(axes), lambda x: gm.transpose(x, axes), (x,), lambda: [x.transpose(axes)])


def _indices(draw, size):
    dtype = draw.pick(np.int32, np.int32, np.int16, np.uint32)
    return indices_around(size, (draw.size(3000),), dtype, draw.seed())


def take(draw):
    axis, shape = draw.pick(0, 0, 1), (draw.size(300), draw.row(300))
    table, indices = _bits(draw, shape, draw.pick(*_ANY_DTYPE)), _indices(draw, shape[axis])

    def expected():
        picks, size = indices.astype(np.int64), shape[axis]
        inside = np.expand_dims((picks >= -size) & (picks < size), 1 - axis)
        return [np.where(inside, table.take(picks % size, axis), np.array(7, table.dtype))]

    gather = functools.partial(gm.take, axis=axis, fill_value=7)
    return Case(f"axis {axis}", gather, (table, indices), expected)


def _scattered(draw, dtype):
    """A table, indices into it and their rows. Few segments make long ones."""
    size, width = draw.size(draw.data.choice((3, 500))), draw.row(200)
    indices = _indices(draw, size)
    table, rows = (draw.integers((count, width), dtype) for count in (size, len(indices)))
    return table, indices, rows


def segment_sum(draw):
    table, ids, rows = _scattered(draw, draw.pick(BF16, F16, F32, np.int32))
    return Case(
        f"{len(table)} segments",
        functools.partial(gm.segment_sum, num_segments=len(table)),
        (rows, ids),
        lambda: [reduced_at(np.zeros_like(table), ids, rows, "add", from_end=False)],
    )


def take_gradient(draw):
    table, indices, rows = arguments = _scattered(draw, draw.pick(BF16, F16, F32))

    def gradient(table, indices, rows):
        return jax.vjp(lambda table: gm.take(table, indices, axis=0), table)[1](rows)

    expected = lambda: [reduced_at(np.zeros_like(table), indices, rows, "add")]  # noqa: E731
    return Case("", gradient, arguments, expected)


def scatter_reduce(draw):
    op = draw.pick("add", "add", "min", "max", "and", "or", "xor")
    floats = (BF16, F16, F32) if op in ("add", "min", "max") else ()
    arguments = _scattered(draw, draw.pick(np.int32, np.int32, np.int16, *floats))
    reduce = functools.partial(gm.scatter_reduce, op=op)
    return Case(op, reduce, arguments, lambda: [reduced_at(*arguments, op)])


def quantize(draw):
    """The input is fp8 values times powers of two, and each block reaches the largest value."""
    block, dtype = draw.pick(fp8.TENSOR, fp8.ROW, fp8.STRIP, fp8.TILE), draw.pick(BF16, F16, F32)
    narrow, is_transposed = draw.pick(fp8.E4M3, fp8.E5M2), draw.pick(False, True)
    shape = draw.row(700), draw.row(900)
    values, scales = fp8.operand(shape, block, narrow, draw.seed())
    values[:, ::128] = jax.numpy.finfo(narrow).max
    x = fp8.dequantized(values, scales / 8, block).astype(dtype)
    return Case(
        f"{block}, {'transposed' if is_transposed else 'as stored'}",
        lambda x: gm.quantize(x.T if is_transposed else x, block, narrow),
        (x.T.copy() if is_transposed else x,),
        lambda: [values, fp8.scales_of(x, block, narrow)],
    )
