"""The self-test's checks of convolutions."""

from functools import partial

import jax
import numpy as np

import jax_gpumem as gm
from jax_gpumem._cases.selftest import Check, Comparisons, integers, is_hopper


def _convolution(config: gm.GemmConfig | None = None, stride: int = 1) -> Comparisons:
    """Tiles span images, and the last block of channels is partly empty."""
    shapes = (45, 26, 30, 72), (3, 3, 72, 136), (45, 26 // stride, 30 // stride, 136)
    x, w, g = (integers(shape, "bfloat16", seed) for seed, shape in enumerate(shapes))
    padded = np.pad(x.astype(np.float32), [(0, 0), (1, 1), (1, 1), (0, 0)])
    y, dx, dw = (np.zeros(array.shape, np.float32) for array in (g, padded, w))
    for i, j in np.ndindex(3, 3):
        seen = np.s_[:, i : i + 26 : stride, j : j + 30 : stride]
        y += padded[seen] @ w[i, j].astype(np.float32)
        dx[seen] += g @ w[i, j].astype(np.float32).T
        dw[i, j] = np.tensordot(padded[seen], g.astype(np.float32), ((0, 1, 2), (0, 1, 2)))

    def convolve(x: jax.Array, w: jax.Array) -> jax.Array:
        numbers, strides = ("NHWC", "HWIO", "NHWC"), (stride, stride)
        return gm.conv_general_dilated(
            x, w, strides, [(1, 1)] * 2, dimension_numbers=numbers, config=config
        )

    found, pull_back = jax.vjp(convolve, x, w)
    yield "conv_general_dilated", found, y
    found_dx, found_dw = pull_back(g)
    yield "its input gradient", found_dx, dx[:, 1:-1, 1:-1]
    yield "its weight gradient", found_dw, dw


RANK = 50
CHECKS = [
    Check("cuda", "conv", _convolution, is_hopper),
    Check(
        "cuda",
        "conv-multicast",
        partial(_convolution, gm.GemmConfig(tile_n=128, cluster_n=2), 2),
        is_hopper,
    ),
]
