"""The self-test's checks of quantization and scaled products."""

from functools import partial

import jax_gpumem as gm
from jax_gpumem._cases.selftest import Check, Comparisons, integers, is_hopper


def _fp8(by_blocks: bool) -> Comparisons:
    """Scales are powers of two. Each row reaches e4m3's largest value in each block."""
    x, w = (integers((3592, 640), "float32", seed) for seed in (0, 1))
    x[:, ::128] = w[:, ::128] = 3.5
    factors = 2.0 ** (integers((len(x), 5 if by_blocks else 1), "float32", 2) // 2)
    x *= factors.repeat(640 // factors.shape[1], axis=1)
    a, a_scales = gm.quantize(x, (1, 128 if by_blocks else None))
    b, b_scales = gm.quantize(w, (128, 128) if by_blocks else (None, None))
    yield "quantize", a_scales, factors / 128
    yield "scaled_matmul", gm.scaled_matmul(a, b, a_scales, b_scales), x @ w.T


RANK = 40
CHECKS = [
    Check("cuda", "fp8", partial(_fp8, by_blocks=False)),
    Check("cuda", "fp8-blocks", partial(_fp8, by_blocks=True), is_hopper),
]
