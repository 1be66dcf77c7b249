"""Random cases of convolutions. Their inputs are small integers, so each element is exact."""

import numpy as np

import jax_gpumem as gm
from tests.conv import forms
from tests.helpers import BF16, F16
from tests.soak.drawing import Case, Kind, wide
from tests.soak.products import PERSISTENT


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
    config = draw.config(PERSISTENT, lambda x: x.k_group_size == 1)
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


KINDS = [Kind(convolution, share=3, rank=10)]
