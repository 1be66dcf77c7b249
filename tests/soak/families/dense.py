"""Random cases of dense products. Their inputs are small integers, so each element is exact."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm
from jax_gpumem._gemm import budget
from tests.conv import forms
from tests.helpers import BF16, F16, F32, ORDERS, subscripts
from tests.ragged.checks import forward_and_backward
from tests.soak.drawing import Case, Kind, wide
from tests.soak.products import PERSISTENT, draw_epilogue

EVERY_KERNEL = "planned", "persistent", "persistent", "ping_pong", "split", "swapped", "mma_sync"


def _sizes(draw, batch=1):
    """M, N and K. Some give each CTA several tiles, and some are deep enough for any split."""
    usual, many_tiles, deep = (700, 700, 700), (2600 // batch, 2600, 200), (150, 300, 5000)
    m, n, k = draw.data.choice((usual, usual, usual, many_tiles, deep))
    return draw.size(m), draw.row(n), draw.size(k)


def _dtypes(draw):
    """Of the operands and the result."""
    dtype = draw.pick(BF16, BF16, F16, F32)
    return dtype, draw.pick(dtype, dtype, F32)


def _stored(array, is_transposed):
    return np.ascontiguousarray(array.mT) if is_transposed else array


def matmul(draw):
    draw.allow_pallas()
    config = draw.config((*EVERY_KERNEL, "fine", "fine"))
    order, (dtype, result) = draw.pick(*ORDERS), _dtypes(draw)
    g, h = draw.data.randint(2, 3), draw.data.randint(2, 3)
    left, right = draw.pick(*[((), ())] * 4, ((g,), ()), ((), (g,)), ((g,), (g,)), ((g, 1), (h,)))
    m, n, k = _sizes(draw, np.prod(np.broadcast_shapes(left, right), dtype=int))
    a, b = draw.integers((*left, m, k), dtype), draw.integers((*right, k, n), dtype)

    def product(*operands):
        a, b = (x.mT if letter == "T" else x for x, letter in zip(operands, order, strict=True))
        return gm.matmul(a, b, preferred_element_type=result, config=config)

    arguments = _stored(a, order[0] == "T"), _stored(b, order[1] == "T")
    expected = lambda: [np.matmul(*wide(a, b)).astype(result)]  # noqa: E731
    return Case(f"{order}, {config}", product, arguments, expected)


def einsum(draw):
    """A batched product, with the axes of each array in any order."""
    draw.allow_pallas()
    config, (dtype, result) = draw.config(EVERY_KERNEL), _dtypes(draw)
    orders = [draw.kernel.sample(range(3), 3) for _ in range(3)]
    terms = ("".join(x[i] for i in y) for x, y in zip(("bmk", "bkn", "bmn"), orders, strict=True))
    text = "{},{}->{}".format(*terms)
    batch, m, n, k = draw.data.randint(2, 6), draw.row(300), draw.row(300), draw.size(400, least=2)
    a, b = draw.integers((batch, m, k), dtype), draw.integers((batch, k, n), dtype)
    return Case(
        f"{text}, {config}",
        functools.partial(gm.einsum, text, preferred_element_type=result, config=config),
        (a.transpose(orders[0]).copy(), b.transpose(orders[1]).copy()),
        lambda: [np.matmul(*wide(a, b)).astype(result).transpose(orders[2])],
    )


def matmul_gradients(draw):
    draw.allow_pallas(0.05)
    order, config, dtype = draw.pick(*ORDERS), draw.config(EVERY_KERNEL), draw.pick(BF16, F16, F32)
    m, n, k = draw.row(600), draw.row(600), draw.row(600)
    a, b, g = (draw.integers(shape, dtype) for shape in ((m, k), (k, n), (m, n)))
    flip_a, flip_b = (letter == "T" for letter in order)

    def expected():
        x, w, dy = wide(a, b, g)
        exact = x @ w, _stored(dy @ w.T, flip_a), _stored(x.T @ dy, flip_b)
        return [array.astype(dtype) for array in exact]

    step = forms.with_gradients(functools.partial(gm.einsum, subscripts(order), config=config))
    return Case(f"{order}, {config}", step, (_stored(a, flip_a), _stored(b, flip_b), g), expected)


def fused_matmul(draw):
    draw.allow_pallas()
    config, dtype, (m, n, k) = draw.config(EVERY_KERNEL), draw.pick(BF16, F16, F32), _sizes(draw)
    a, b = draw.integers((m, k), dtype), draw.integers((k, n), dtype)
    epilogue, *operands = draw_epilogue(draw, m, n, dtype)

    def product(a, b, *operands):
        return gm.fused_matmul(a, b, functools.partial(epilogue, jnp), *operands, config=config)

    def expected():
        return [x.astype(dtype) for x in epilogue(np, np.matmul(*wide(a, b)), *wide(*operands))]

    return Case(f"{epilogue.__name__}, {config}", product, (a, b, *operands), expected)


def fused_reductions(draw):
    config, dtype, (m, n, k) = draw.config(PERSISTENT), draw.pick(BF16, F16, F32), _sizes(draw)
    a, b, bias = (draw.integers(shape, dtype, bound=1) for shape in ((m, k), (k, n), (n,)))
    axis, stores = draw.pick(0, 1), draw.pick(True, False)
    size, lines = ((m, n), (n, m))[axis]
    labels = np.int32([draw.data.randrange(size) for _ in range(lines)])

    def epilogue(xp, acc, bias, labels):
        y = acc + bias
        picked = xp.take_along_axis(y, xp.expand_dims(labels, axis), axis)
        return [y.astype(dtype)] * stores + [y.sum(axis), y.min(1 - axis), y.argmax(axis), picked]

    def product(a, b, *operands):
        function = functools.partial(epilogue, jnp)
        return gm.fused_matmul(a, b, function, *operands, preferred_element_type=F32, config=config)

    def expected():
        results = epilogue(np, np.matmul(*wide(a, b)), *wide(bias), labels)
        return [x.astype(np.int32 if x.dtype.kind == "i" else F32) for x in results]

    return Case(f"axis {axis}, {config}", product, (a, b, bias, labels), expected)


def fused_gradients(draw):
    config, dtype = draw.config(EVERY_KERNEL), draw.pick(BF16, BF16, F32)
    m, n, k = draw.size(500), draw.row(500), draw.row(500)
    a, b, g, bias = (draw.integers(shape, dtype) for shape in ((m, k), (k, n), (m, n), (n,)))

    def layer(a, b, bias):
        return gm.fused_matmul(a, b, lambda acc: jax.nn.relu(acc + bias), config=config)

    def expected():
        x, w, dy, row = wide(a, b, g, bias)
        y = np.maximum(x @ w + row, 0)
        dy *= y > 0
        return [array.astype(dtype) for array in (y, dy @ w.T, x.T @ dy)]

    step = functools.partial(forward_and_backward, layer)
    return Case(str(config), step, (a, b, g, bias), expected)


def gated_matmul(draw):
    draw.allow_pallas()
    config, dtype, (m, n, k) = draw.config(EVERY_KERNEL), draw.pick(BF16, F16, F32), _sizes(draw)
    x, gate, up = (draw.integers(shape, dtype, bound=1) for shape in ((m, k), (k, n), (k, n)))

    def expected():
        first, second = (np.matmul(*wide(x, w)) for w in (gate, up))
        return [(np.maximum(first, 0) * second).astype(dtype)]

    product = functools.partial(gm.gated_matmul, activation=jax.nn.relu, config=config)
    return Case(str(config), product, (x, gate, up), expected)


def stream_k(draw):
    """Two products of one shape, so that the second can inherit the first's workspace."""

    def has_registers(config):
        room = budget.most_accumulator_registers(dataclasses.replace(config, stream_k=2))
        return budget.accumulator_registers(config) <= room

    config = draw.config(("persistent", "ping_pong"), has_registers)
    config = dataclasses.replace(config, stream_k=draw.data.choice((2, 3, 7, 20, 128)))
    if config.tile_n > 64 and config.cluster_m < 4:
        config = dataclasses.replace(config, tile_n=config.tile_n - draw.pick(0, 0, 16))
    order, dtype, (m, n, k) = draw.pick(*ORDERS), draw.pick(BF16, F16, F32), _sizes(draw)
    a, other, b = (draw.integers(shape, dtype) for shape in ((m, k), (m, k), (k, n)))
    epilogue, *operands = draw_epilogue(draw, m, n, dtype)
    flip_a, flip_b = (letter == "T" for letter in order)

    def products(a, other, b, *operands):
        plain = gm.einsum(subscripts(order), a, b, config=config)
        function = functools.partial(epilogue, jnp)
        return plain, gm.fused_matmul(
            other, b.T if flip_b else b, function, *operands, config=config
        )

    def expected():
        plain, second = (np.matmul(*wide(x, b)) for x in (a, other))
        return [x.astype(dtype) for x in (plain, *epilogue(np, second, *wide(*operands)))]

    arguments = _stored(a, flip_a), other, _stored(b, flip_b), *operands
    return Case(f"{order}, {epilogue.__name__}, {config}", products, arguments, expected)


KINDS = [
    Kind(matmul, share=12, rank=0),
    Kind(einsum, share=3, rank=1),
    Kind(matmul_gradients, share=2, rank=2),
    Kind(fused_matmul, share=4, rank=3),
    Kind(fused_gradients, share=1, rank=4),
    Kind(gated_matmul, share=2, rank=5),
    Kind(fused_reductions, share=2, rank=20),
    Kind(stream_k, share=3, rank=40),
]
