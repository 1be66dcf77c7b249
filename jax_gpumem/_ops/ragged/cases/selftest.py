"""The self-test's checks of ragged products."""

from functools import partial

import jax
import numpy as np

import jax_gpumem as gm
from jax_gpumem._cases.selftest import Check, Comparisons, integers


def _ragged(
    config: gm.GemmConfig | None = None, gathers: bool = False, rows: int = 9000
) -> Comparisons:
    """Some of the 40 groups are empty, they end anywhere, and the last rows are in none."""
    random = np.random.default_rng(0)
    sizes = random.multinomial(rows - 50, random.dirichlet([0.2] * 40)).astype(np.int32)
    shapes = (rows, 328), (len(sizes), 328, 520), (rows, 520)
    x, w, g = (integers(shape, "bfloat16", seed) for seed, shape in enumerate(shapes))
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


RANK = 30
CHECKS = [
    Check("cuda", "ragged-one-cta", partial(_ragged, gm.GemmConfig(cluster_m=1))),
    Check("cuda", "ragged-two-ctas", partial(_ragged, gm.GemmConfig())),
    Check("cuda", "ragged-gather", partial(_ragged, gathers=True)),
    Check("pallas", "ragged", _ragged),
]
