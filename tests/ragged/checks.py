"""Runs a ragged op under the present options, forward and backward. Each element must be exact."""

import functools

import jax
import numpy as np

import jax_gpumem as gm
from tests.fused.test_kernels import every_kind
from tests.gemm.test_values import config
from tests.helpers import BF16, F32, assert_same, integers, into_poison, on_cpu
from tests.ragged import reference

SMALL = config(64, 64, stages=2)
LARGEST = 2**31 - 1


def forward_and_backward(product, x, w, g, *routing):
    y, pull_back = jax.vjp(lambda x, w: product(x, w, *routing), x, w)
    return y, *pull_back(g)


def drawn(shapes, sizes, rows, dtype):
    """`x`, `w` and `g`. The weights of an empty group must reach nothing."""
    x, w, g = (integers(shape, dtype, seed) for seed, shape in enumerate(shapes))
    w[[span.start == span.stop for span in reference.spans(sizes, rows)]] = np.nan
    return x, w, g


def assert_each_same(product, arguments, expected):
    ours = functools.partial(forward_and_backward, product)
    for i, array in enumerate(expected):
        assert_same(into_poison(lambda *xs, i=i: ours(*xs)[i], *arguments), array)


def plain_arguments(shape, sizes, dtype=BF16):
    """`x`, `w`, `g` and the sizes. Rows that are in no group must reach nothing."""
    m, n, k = shape
    x, w, g = drawn([(m, k), (len(sizes), k, n), (m, n)], sizes, m, dtype)
    end = reference.spans(sizes, m)[-1].stop
    x[end:] = g[end:] = np.nan
    return x, w, g, np.array(sizes, np.int32)


def check(shape, sizes, config=SMALL, dtype=BF16):
    arguments = plain_arguments(shape, sizes, dtype)
    product = functools.partial(gm.ragged_dot, config=config)
    assert_each_same(product, arguments, reference.forward_and_backward(*arguments))


def indices_into(table, sizes, rows):
    """Some repeat or are out of range. Only the rows in no group pick the table's NaN."""
    table[-1] = np.nan
    indices = np.random.default_rng(0).integers(0, len(table) - 1, rows, np.int32)
    indices[1:8:2] = [-1, len(table), LARGEST, -LARGEST - 1][: len(indices[1:8:2])]
    indices[reference.spans(sizes, rows)[-1].stop :] = len(table) - 1
    return indices


def check_gathered(shape, sizes, config=SMALL, dtype=BF16, table_rows=23):
    m, n, k = shape
    x, w, g = drawn([(table_rows, k), (len(sizes), k, n), (m, n)], sizes, m, dtype)
    indices = indices_into(x, sizes, m)
    y, rows, dw = reference.forward_and_backward(reference.gathered(x, indices), w, g, sizes)

    def product(x, w, sizes, indices):
        return gm.ragged_dot(x, w, sizes, lhs_indices=indices, config=config)

    expected = y, reference.summed(rows, indices, table_rows), dw
    assert_each_same(product, (x, w, g, np.int32(sizes), indices), expected)


def check_summed(shape, sizes, config=SMALL, dtype=BF16, table_rows=23):
    m, n, k = shape
    x, w, g = drawn([(m, k), (len(sizes), k, n), (table_rows, n)], sizes, m, dtype)
    ids = indices_into(g, sizes, m)
    rows, dx, dw = reference.forward_and_backward(x, w, reference.gathered(g, ids), sizes)
    product = functools.partial(gm.summed_ragged_dot, num_segments=table_rows, config=config)
    expected = reference.summed(rows, ids, table_rows), dx, dw
    assert_each_same(product, (x, w, g, np.int32(sizes), ids), expected)


def check_gate_gradient(shape, sizes, config=SMALL, dtype=BF16):
    """That of the rows, which is one product of two terms. It rounds only their sum."""
    m, n, k = shape
    x, g = integers((m, k), dtype, 1, bound=1), integers((m, n), dtype, 2, bound=1)
    w_gate, w_up = (integers((len(sizes), k, n), dtype, seed, bound=1) for seed in (3, 4))

    def gradient(x, w_gate, w_up, g, sizes):
        layer = functools.partial(gm.gated_ragged_dot, activation=lambda gate: gate, config=config)
        return jax.vjp(lambda x: layer(x, w_gate, w_up, sizes), x)[1](g)[0]

    x32, g32, *weights = (array.astype(F32) for array in (x, g, w_gate, w_up))
    slopes = [reference.forward_and_backward(x32, w, g32, sizes)[0] for w in weights[::-1]]
    expected = sum(
        reference.forward_and_backward(x32, w, g32 * slope, sizes)[1]
        for w, slope in zip(weights, slopes, strict=True)
    )
    found = into_poison(gradient, x, w_gate, w_up, g, np.int32(sizes))
    assert_same(found, expected.astype(dtype))


def check_fused(shape, sizes, config=SMALL, dtype=BF16, gathers=False):
    """An epilogue with each kind of operand, and a gate."""
    m, n, k = shape
    x, w = integers((23 if gathers else m, k), dtype, 1), integers((len(sizes), k, n), dtype, 2)
    indices = np.arange(m, dtype=np.int32) * 7 % 25 - 1 if gathers else None
    column = integers((m, 1), np.int8, 4)
    operands = np.float32(0.5), integers((n,), dtype, 3), column, integers((m, n), dtype, 5, 50)
    operands += (integers((m, n), F32, 6) > 0,)

    def both(ops, keywords, x, w, sizes, *operands):
        keywords = keywords | {"lhs_indices": indices}
        scaled = {"activation": lambda gate: jax.nn.relu(gate) * column + 1}
        return (
            ops.fused_ragged_dot(x, w, sizes, every_kind, *operands, **keywords),
            ops.gated_ragged_dot(x, w, w[::-1, ::-1], sizes, **scaled, **keywords),
        )

    arguments = x, w, np.int32(sizes), *operands
    found = jax.jit(functools.partial(both, gm, {"config": config}))(*arguments)
    assert_same(found, on_cpu(functools.partial(both, reference, {}), *arguments))
