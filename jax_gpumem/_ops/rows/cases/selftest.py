"""The self-test's checks of the row kernel, and of a cache's update."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm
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


def _cache_update() -> Comparisons:
    new, cache = integers((5, 1, 3, 42), "bfloat16"), integers((5, 300, 3, 42), "bfloat16", 1)
    for position, place in (7, 7), (-2, 298), (999, 299):
        inputs = jax.device_put((new, cache, -cache, np.int32(position)))
        *found, _ = norms.accelerated(remember, *inputs, implementation="cuda")
        keys, values = cache.copy(), -cache
        keys[:, [place]] = np.concatenate([-new[..., 21:], new[..., :21]], -1)
        values[:, [place]] = new
        yield f"keys at {position}", found[0], keys
        yield f"values at {position}", found[1], values


def remember(new: Any, keys: Any, values: Any, position: Any) -> list[jax.Array]:
    """`accelerate` joins the writes that one of our ops waits for."""
    turned = jnp.concatenate([-new[..., 21:], new[..., :21]], -1)
    keys = jax.lax.dynamic_update_slice_in_dim(keys, turned, position, 1)
    values = jax.lax.dynamic_update_slice_in_dim(values, new, position, 1)
    return [keys, values, gm.einsum("btnh,btnh->bn", keys, values, implementation="xla")]


RANK = 55
CHECKS = [
    Check("cuda", "rows", _rows, is_ampere_or_later),
    Check("cuda", "cache-update", _cache_update, is_ampere_or_later),
]
