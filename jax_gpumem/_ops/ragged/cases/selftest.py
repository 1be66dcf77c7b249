"""The self-test's checks of ragged products."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm
from jax_gpumem._cases.selftest import Check, Comparisons, integers, is_ampere_or_later
from jax_gpumem._ops.ragged.forms import Form


def _ragged(
    config: gm.GemmConfig | None = None,
    gathers: bool = False,
    rows: int = 9000,
    dtype: str = "bfloat16",
) -> Comparisons:
    """Some of the 40 groups are empty, they end anywhere, and the last rows are in none."""
    random = np.random.default_rng(0)
    sizes = random.multinomial(rows - 50, random.dirichlet([0.2] * 40)).astype(np.int32)
    shapes = (rows, 328), (len(sizes), 328, 520), (rows, 520)
    x, w, g = (integers(shape, dtype, seed) for seed, shape in enumerate(shapes))
    indices = random.integers(-9, rows + 9, rows, np.int32) if gathers else np.arange(rows)
    picked = x[indices % rows].astype(np.float32) * (indices == indices % rows)[:, None]
    y, dx, dw = (np.zeros(array.shape, np.float32) for array in (g, x, w))
    for group, end in enumerate(np.cumsum(sizes)):
        own, weights = slice(end - sizes[group], end), w[group].astype(np.float32)
        y[own], dx[own], dw[group] = (
            picked[own] @ weights,
            g[own] @ weights.T,
            picked[own].T @ g[own],
        )

    def product(x: jax.Array, w: jax.Array) -> jax.Array:
        return gm.ragged_dot(x, w, sizes, lhs_indices=indices if gathers else None, config=config)

    found, pull_back = jax.vjp(product, x, w)
    yield "ragged_dot", found, y
    found_dx, found_dw = pull_back(g)
    yield "its weight gradient", found_dw, dw
    if not gathers:  # A gather's gradient is a sum of rounded rows.
        yield "its input gradient", found_dx, dx


def _long_weight_gradient(rows: int = 17000, width: int = 2048) -> Comparisons:
    """It is long enough to take its groups by size. Columns repeat, to keep the reference quick."""
    random = np.random.default_rng(0)
    sizes = random.multinomial(rows - 50, random.dirichlet([0.2] * 70)).astype(np.int32)
    x, g = integers((rows, 131), "float32", 0), integers((rows, 137), "float32", 1)
    of_x, of_g = (np.arange(width) % array.shape[1] for array in (x, g))
    spans = (slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True))
    expected = np.stack([x[own].T @ g[own] for own in spans])
    wide = jnp.asarray(x, jnp.bfloat16)[:, of_x], jnp.asarray(g, jnp.bfloat16)[:, of_g]
    found = gm.ragged_dot_general(*wide, sizes, Form.DEPTH.dimension_numbers)
    # Every seventh row and column still reaches each tile.
    yield "a weight gradient", found[:, ::7, ::7], expected[:, of_x[::7]][:, :, of_g[::7]]


def _gate(config: gm.GemmConfig | None, rows: int = 3000) -> Comparisons:
    """An epilogue, and then a gradient that is one product of two terms."""
    sizes = np.int32([rows // 3, 0, rows // 2 + 1, 7])
    shapes = (rows, 136), (len(sizes), 136, 200), (len(sizes), 136, 200), (rows, 200)
    x, w_gate, w_up, g = (np.sign(integers(x, "float32", seed)) for seed, x in enumerate(shapes))
    g.ravel()[np.arange(g.size) % 37 > 0] = 0  # Each term is then exact in bfloat16 too.
    y, dx = np.zeros_like(g), np.zeros_like(x)
    for group, end in enumerate(np.cumsum(sizes)):
        own = slice(end - sizes[group], end)
        gate, up = x[own] @ w_gate[group], x[own] @ w_up[group]
        y[own] = gate * up
        dx[own] = (g[own] * up) @ w_gate[group].T + (g[own] * gate) @ w_up[group].T

    def layer(x: jax.Array) -> jax.Array:
        weights = w_gate.astype(x.dtype), w_up.astype(x.dtype)
        return gm.gated_ragged_dot(x, *weights, sizes, activation=lambda gate: gate, config=config)

    found, pull_back = jax.vjp(layer, x.astype(jnp.bfloat16))
    yield "gated_ragged_dot", found, y
    yield "its input gradient", pull_back(g.astype(found.dtype))[0], dx


def _with_mma_sync(name: str, check: Callable[..., Comparisons], tile_m: int, tile_n: int) -> Check:
    config = gm.GemmConfig(tile_m=tile_m, tile_n=tile_n, cluster_m=1, mma_sync=True)
    return Check("cuda", name, partial(check, config), is_ampere_or_later)


RANK = 30
CHECKS = [
    _with_mma_sync("ragged-mma-sync", _ragged, 128, 128),
    _with_mma_sync("ragged-mma-sync-gather", partial(_ragged, gathers=True), 64, 128),
    _with_mma_sync("ragged-mma-sync-tf32", partial(_ragged, dtype="float32"), 64, 64),
    _with_mma_sync("ragged-mma-sync-gate", _gate, 16, 128),
    Check("cuda", "ragged-one-cta", partial(_ragged, gm.GemmConfig(cluster_m=1))),
    Check("cuda", "ragged-two-ctas", partial(_ragged, gm.GemmConfig())),
    Check("cuda", "ragged-gather", partial(_ragged, gathers=True)),
    Check("cuda", "ragged-balanced", _long_weight_gradient),
    Check("pallas", "ragged", _ragged),
]
