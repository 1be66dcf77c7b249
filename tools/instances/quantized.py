"""Instances of the GEMM with quantised weights: each storage order, way to scale and main loop."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_gpumem import GemmConfig
from jax_gpumem._card import Card
from jax_gpumem._gemm.arrangement import Run, Stack
from jax_gpumem._ops.quantized.cuda import QuantizedGemm
from jax_gpumem._ops.quantized.product import QuantizedArrangement, Strip


def sources(card: Card) -> list[str]:
    if card.has_tmem:
        return []
    m, n, k = (Run((label,), 256) for label in range(3))

    def matrix(rows: Run, columns: Run, dtype: DTypeLike) -> Stack:
        return Stack((rows, columns), np.dtype(dtype), False, (0, 0))

    x, result = matrix(m, k, jnp.bfloat16), matrix(m, n, jnp.bfloat16)
    scales, zeros = (Strip(np.dtype(dtype), 32, 1, False) for dtype in (jnp.float32, jnp.uint4))
    dense = QuantizedArrangement(
        False, x, matrix(k, n, jnp.uint4), result, m, n, k, (), scales, zeros, groups=None
    )
    ragged = dataclasses.replace(
        dense, b=matrix(n, k, jnp.int8), scales=scales._replace(group=None), zeros=None, groups=4
    )
    return [
        QuantizedGemm(problem, GemmConfig(tile_m=rows, tile_n=128, cluster_m=1), card).source()
        for problem, rows in ((dense, 16), (ragged, 32))
    ]
