"""Random cases of the ops that move or reduce data."""

import functools

import jax
import numpy as np

import jax_gpumem as gm
from tests.helpers import BF16, F16, F32
from tests.movement.data import indices_around, random_bits, reduced_at
from tests.soak.drawing import Case, Kind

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


KINDS = [
    Kind(copy, share=1, rank=12),
    Kind(transpose, share=2, rank=13),
    Kind(take, share=1, rank=14),
    Kind(take_gradient, share=1, rank=15),
    Kind(segment_sum, share=1, rank=16),
    Kind(scatter_reduce, share=2, rank=17),
]
