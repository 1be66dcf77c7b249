"""The self-test's check of the row kernel."""

from typing import Any

import jax

from jax_gpumem._cases.selftest import Check, Comparisons, integers, is_ampere_or_later
from jax_gpumem._ops.rows.cases import norms


def _rows() -> Comparisons:
    """A part of a warp, a warp and several warps hold a row. Each CTA takes several turns."""
    for shape in (40001, 72), (5003, 768), (1201, 4104):
        x, y = (integers(shape, "bfloat16", seed) for seed in (0, 1))
        inputs = x, y, integers(shape[-1:], "float32")
        # Given NumPy's arrays, NumPy would run the formula.
        found = norms.accelerated(norms.exact, *jax.device_put(inputs), implementation="cuda")
        labels = (f"{name} of {shape}" for name in ("rows", "row sums", "column sums"))
        yield from zip(labels, found, norms.exact(*inputs), strict=True)

    # With a few long rows and no sums over them, a thread holds its part of the scale too.
    x, scale = integers((3, 4104), "float32"), integers((4104,), "float32", 1)
    found = norms.accelerated(_centred, *jax.device_put((x, scale)), implementation="cuda")
    yield "a few rows", found, _centred(x, scale)


def _centred(x: Any, scale: Any) -> Any:
    return (x - x.sum(-1, keepdims=True)) * scale


RANK = 55
CHECKS = [Check("cuda", "rows", _rows, is_ampere_or_later)]
