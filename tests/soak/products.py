"""Random cases of each product. Their inputs are small integers, so each element is exact."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm
from jax_gpumem._gemm import budget
from tests.conv import forms
from tests.fp8 import reference as fp8
from tests.helpers import BF16, F16, F32, ORDERS, subscripts
from tests.ragged import reference as ragged
from tests.ragged.checks import forward_and_backward
from tests.soak.drawing import Case, wide

_EVERY_KERNEL = "planned", "persistent", "persistent", "ping_pong", "split", "swapped", "mma_sync"
_PERSISTENT = "planned", "persistent", "persistent", "ping_pong"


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
    order, config, (dtype, result) = draw.pick(*ORDERS), draw.config(_EVERY_KERNEL), _dtypes(draw)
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
    config, (dtype, result) = draw.config(_EVERY_KERNEL), _dtypes(draw)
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
    order, config, dtype = draw.pick(*ORDERS), draw.config(_EVERY_KERNEL), draw.pick(BF16, F16, F32)
    m, n, k = draw.row(600), draw.row(600), draw.row(600)
    a, b, g = (draw.integers(shape, dtype) for shape in ((m, k), (k, n), (m, n)))
    flip_a, flip_b = (letter == "T" for letter in order)

    def expected():
        x, w, dy = wide(a, b, g)
        exact = x @ w, _stored(dy @ w.T, flip_a), _stored(x.T @ dy, flip_b)
        return [array.astype(dtype) for array in exact]

    step = forms.with_gradients(functools.partial(gm.einsum, subscripts(order), config=config))
    return Case(f"{order}, {config}", step, (_stored(a, flip_a), _stored(b, flip_b), g), expected)


def _bias_and_relu(xp, acc, row, column, matrix):
    return [xp.maximum(acc + row, 0)]


def _residual(xp, acc, row, column, matrix):
    return [acc * column + matrix]


def _two_results(xp, acc, row, column, matrix):
    return [xp.where(matrix > 0, acc - column, row), acc + 2 * matrix]


def _epilogue(draw, m, n, dtype):
    """A function of `np` or `jnp`, the product and these operands."""
    operands = (draw.integers(shape, dtype) for shape in ((n,), (m, 1), (m, n)))
    return draw.pick(_bias_and_relu, _residual, _two_results), *operands


def fused_matmul(draw):
    draw.allow_pallas()
    config, dtype, (m, n, k) = draw.config(_EVERY_KERNEL), draw.pick(BF16, F16, F32), _sizes(draw)
    a, b = draw.integers((m, k), dtype), draw.integers((k, n), dtype)
    epilogue, *operands = _epilogue(draw, m, n, dtype)

    def product(a, b, *operands):
        return gm.fused_matmul(a, b, functools.partial(epilogue, jnp), *operands, config=config)

    def expected():
        return [x.astype(dtype) for x in epilogue(np, np.matmul(*wide(a, b)), *wide(*operands))]

    return Case(f"{epilogue.__name__}, {config}", product, (a, b, *operands), expected)


def fused_gradients(draw):
    config, dtype = draw.config(_EVERY_KERNEL), draw.pick(BF16, BF16, F32)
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
    config, dtype, (m, n, k) = draw.config(_EVERY_KERNEL), draw.pick(BF16, F16, F32), _sizes(draw)
    x, gate, up = (draw.integers(shape, dtype, bound=1) for shape in ((m, k), (k, n), (k, n)))

    def expected():
        first, second = (np.matmul(*wide(x, w)) for w in (gate, up))
        return [(np.maximum(first, 0) * second).astype(dtype)]

    product = functools.partial(gm.gated_matmul, activation=jax.nn.relu, config=config)
    return Case(str(config), product, (x, gate, up), expected)


def _suits_groups(config):
    return config.k_group_size == 1 and budget.accumulator_registers(config) <= 128


def _group_sizes(draw, rows):
    """Uneven, with empty ones. They may leave rows over, pass the last row, or be negative."""
    rng = np.random.default_rng(draw.seed())
    total = draw.data.choice((rows, rows, rows * 3 // 4, rows + 9))
    sizes = rng.multinomial(total, rng.dirichlet([0.5] * draw.size(40))).astype(np.int32)
    return np.where(rng.random(len(sizes)) < 0.03, -sizes, sizes)


def _indices(draw, count, table_rows):
    return np.random.default_rng(draw.seed()).integers(-2, table_rows + 2, count, np.int32)


def _experts(draw, bound=3):
    """The config, the rows, the weights and the groups' sizes."""
    draw.allow_pallas(0.06)
    config, dtype = draw.config(_PERSISTENT, _suits_groups), draw.pick(BF16, BF16, F16, F32)
    m, n, k = draw.size(2000), draw.row(300), draw.row(300)
    sizes = _group_sizes(draw, m)
    x, w = (draw.integers(shape, dtype, bound) for shape in ((m, k), (len(sizes), k, n)))
    return config, x, w, sizes


def _by_groups(x, w, sizes):
    x, w = wide(x, w)
    product = np.zeros((len(x), w.shape[-1]), np.float32)
    for weights, rows in zip(w, ragged.spans(sizes, len(x)), strict=True):
        product[rows] = x[rows] @ weights
    return product


def ragged_dot(draw):
    """Plain, fused or gated, and with or without a gather."""
    config, x, w, sizes = _experts(draw, bound=1)
    form, rows, indices = draw.pick("plain", "fused", "gated"), x, None
    if draw.pick(False, True):
        x = x[: draw.data.randint(1, len(x))]
        indices = _indices(draw, len(rows), len(x))
        rows = ragged.gathered(x, indices)
    epilogue, *operands = _epilogue(draw, len(rows), w.shape[-1], x.dtype)
    operands = {"plain": [], "fused": operands, "gated": [w[::-1, ::-1].copy()]}[form]

    def product(x, w, sizes, indices, *operands):
        keywords = {"lhs_indices": indices, "config": config}
        if form == "gated":
            return gm.gated_ragged_dot(x, w, *operands, sizes, activation=jax.nn.relu, **keywords)
        if form == "fused":
            finish = functools.partial(epilogue, jnp)
            return gm.fused_ragged_dot(x, w, sizes, finish, *operands, **keywords)
        return gm.ragged_dot(x, w, sizes, **keywords)

    def expected():
        results = [_by_groups(rows, w, sizes)]
        if form == "gated":
            results = [np.maximum(*results, 0) * _by_groups(rows, *operands, sizes)]
        if form == "fused":
            results = epilogue(np, *results, *wide(*operands))
        return [array.astype(x.dtype) for array in results]

    return Case(f"{form}, {config}", product, (x, w, sizes, indices, *operands), expected)


def summed_ragged_dot(draw):
    config, x, w, sizes = _experts(draw)
    segments = draw.size(300)
    ids = _indices(draw, len(x), segments)
    return Case(
        f"{segments} segments, {config}",
        functools.partial(gm.summed_ragged_dot, num_segments=segments, config=config),
        (x, w, sizes, ids),
        lambda: [ragged.summed(_by_groups(x, w, sizes).astype(x.dtype), ids, segments)],
    )


def ragged_gradients(draw):
    config, x, w, sizes = _experts(draw)
    arguments = x, w, draw.integers((len(x), w.shape[-1]), x.dtype), sizes
    step = functools.partial(forward_and_backward, functools.partial(gm.ragged_dot, config=config))
    return Case(str(config), step, arguments, lambda: ragged.forward_and_backward(*arguments))


def scaled_matmul(draw):
    """Dense or by groups."""
    config = draw.config(_PERSISTENT[:-1], lambda x: _suits_groups(x) and x.tile_n % 64 == 0)
    blocks = [draw.pick(fp8.TENSOR, fp8.ROW, fp8.STRIP, fp8.STRIP, fp8.TILE) for _ in range(2)]
    dtypes = [draw.pick(fp8.E4M3, fp8.E4M3, fp8.E5M2) for _ in range(2)]
    result, m, n, k = draw.pick(BF16, F16, F32), draw.size(900), draw.row(600), draw.size(900)
    sizes = [_group_sizes(draw, m)[:8]] if draw.pick(False, False, True) else []
    shapes = (m, k), (*map(len, sizes), n, k)
    sides = list(map(fp8.operand, shapes, blocks, dtypes, (draw.seed(), draw.seed())))

    def expected():
        left, right = (fp8.dequantized(*x, block) for x, block in zip(sides, blocks, strict=True))
        return [(_by_groups(left, right.mT, *sizes) if sizes else left @ right.T).astype(result)]

    op = gm.scaled_ragged_dot if sizes else gm.scaled_matmul
    (a, a_scales), (b, b_scales) = sides
    product = functools.partial(
        op, preferred_element_type=result, config=config, **fp8.block_shapes(blocks)
    )
    return Case(f"{blocks}, {config}", product, (a, b, a_scales, b_scales, *sizes), expected)


def _by_taps(form, *arrays):
    """The output and both gradients, from the input, the filter and the cotangent."""
    spatial = "DHW"[3 - len(form.image) :]
    usual = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    orders = [list(map(x.index, y)) for x, y in zip(form.numbers, usual, strict=True)]
    x, w, g = map(np.transpose, arrays, orders)
    margin = max(abs(width) for widths in form.padding for width in widths)
    padded = np.pad(x, [(0, 0), *[(margin, margin)] * len(spatial), (0, 0)])
    y, dx, dw = map(np.zeros_like, (g, padded, w))
    for tap in np.ndindex(form.window):
        starts = margin - np.array(form.padding)[:, 0] + np.multiply(tap, form.rhs_dilation)
        stops = starts + np.multiply(g.shape[1:-1], form.strides)
        seen = slice(None), *map(slice, starts, stops, form.strides)
        y += padded[seen] @ w[tap]
        dx[seen] += g @ w[tap].T
        dw[tap] = padded[seen].reshape(-1, x.shape[-1]).T @ g.reshape(-1, g.shape[-1])
    dx = dx[:, *(slice(margin, margin + size) for size in form.image)]
    return [a.transpose(np.argsort(orders[i])) for a, i in ((y, 2), (dx, 0), (dw, 1))]


def convolution(draw):
    """A third of them with both gradients."""
    config = draw.config(_PERSISTENT, lambda x: x.k_group_size == 1)
    rank, has_gradients = draw.pick(1, 2, 2, 3), draw.pick(False, False, True)

    def per_axis(*choices):
        return tuple(draw.data.choice(choices) for _ in range(rank))

    window, spacing = per_axis(1, 2, 3, 3), per_axis(1, 1, 2)
    # Room for one window, even where the padding cuts a pixel from each end.
    least = [(taps - 1) * step + 3 for taps, step in zip(window, spacing, strict=True)]
    form = forms.Form(
        image=tuple(draw.size((200, 20, 7)[rank - 1], x) for x in least),
        window=window,
        channels=(8 * draw.size(17), 8 * draw.size(25) if has_gradients else draw.row(200)),
        batch=draw.size(5),
        strides=per_axis(1, 1, 2, 3),
        padding=tuple(zip(per_axis(-1, 0, 1, 2), per_axis(-1, 0, 1, 2), strict=True)),
        rhs_dilation=spacing,
        layout=draw.pick(
            forms.CHANNELS_LAST, forms.CHANNELS_LAST, forms.OHWI, forms.CHANNELS_FIRST
        ),
        dtype=draw.pick(BF16, F16),
    )
    operands = form.with_cotangent()
    arguments = operands[: 2 + has_gradients]
    wrap = forms.with_gradients if has_gradients else lambda function: function

    def expected():
        exact = _by_taps(form, *wide(*operands))
        return [array.astype(form.dtype) for array in exact[: 3 if has_gradients else 1]]

    return Case(f"{form}, {config}", wrap(form.through(gm, config=config)), arguments, expected)
