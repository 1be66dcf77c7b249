"""Random cases of products with quantised weights."""

import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm
from tests.helpers import BF16, F16, F32
from tests.quantized import reference
from tests.quantized.reference import E4M3, E8M0, FORMATS, S4, S8, U4, U8
from tests.soak.drawing import Case, Kind
from tests.soak.families.ragged import by_groups, group_sizes
from tests.soak.products import draw_epilogue


def quantized_matmul(draw):
    """Dense or by groups, with an epilogue or without."""
    dtype, narrow, group = draw.pick(BF16, F16), draw.pick(*FORMATS), draw.pick(0, 16, 32, 96, 256)
    height = draw.pick(8, 16, 32, 64, 128)
    width = draw.pick(128, 256) if height < 128 else 128
    tile = {"tile_m": height, "tile_n": width, "cluster_m": 1}
    config = draw.pick(None, gm.GemmConfig(**tile, cluster_k=draw.data.randint(1, 8)))
    m, n = draw.size(200), draw.row(600)
    k = group * draw.size(2000 // group) if group else draw.row(2000)
    sizes = [group_sizes(draw, m)[:8]] if draw.pick(False, False, True) else []
    stack, is_transposed = tuple(map(len, sizes)), draw.pick(False, True)

    def small(shape, own):
        return (draw.integers(shape, np.int8) + 8 * (own in (U4, U8))).astype(own)

    x, values = draw.integers((m, k), dtype), small((*stack, k, n), narrow)
    strip = (*stack, k // (group or k), n)
    scales = reference.powers_of_two(strip, draw.pick(BF16, F16, F32, E4M3, E8M0), draw.seed())
    zeros = (own := draw.pick(None, None, None, U4, S4, S8, BF16, F32)) and small(strip, own)
    epilogue, *operands = draw_epilogue(draw, m, n, F32) if draw.pick(False, True) else [None]

    def product(x, stored, scales, zeros, sizes, *operands):
        op = gm.quantized_ragged_dot if sizes else gm.quantized_matmul
        return op(
            *(x, stored.mT if is_transposed else stored, scales, *sizes, zeros),
            preferred_element_type=F32,
            epilogue=epilogue and (lambda sums: epilogue(jnp, sums, *operands)),
            config=config,
        )

    def expected():
        weights = reference.dequantized(values, scales, zeros).astype(F32)
        sums = by_groups(x, weights, *sizes) if sizes else x.astype(F32) @ weights
        return epilogue(np, sums, *operands) if epilogue else [sums]

    stored = values.mT.copy() if is_transposed else values
    description = f"{'transposed' if is_transposed else 'as stored'}, {config}"
    return Case(description, product, (x, stored, scales, zeros, sizes, *operands), expected)


KINDS = [Kind(quantized_matmul, share=3, rank=35)]
