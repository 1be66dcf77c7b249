"""Random cases of scaled products and of quantization."""

import functools

import jax

import jax_gpumem as gm
from tests.fp8 import reference as fp8
from tests.helpers import BF16, F16, F32
from tests.soak.drawing import Case, Kind
from tests.soak.families.ragged import by_groups, group_sizes, suits_groups
from tests.soak.products import PERSISTENT


def scaled_matmul(draw):
    """Dense or by groups."""
    config = draw.config(PERSISTENT[:-1], lambda x: suits_groups(x) and x.tile_n % 64 == 0)
    blocks = [draw.pick(fp8.TENSOR, fp8.ROW, fp8.STRIP, fp8.STRIP, fp8.TILE) for _ in range(2)]
    dtypes = [draw.pick(fp8.E4M3, fp8.E4M3, fp8.E5M2) for _ in range(2)]
    result, m, n, k = draw.pick(BF16, F16, F32), draw.size(900), draw.row(600), draw.size(900)
    sizes = [group_sizes(draw, m)[:8]] if draw.pick(False, False, True) else []
    shapes = (m, k), (*map(len, sizes), n, k)
    sides = list(map(fp8.operand, shapes, blocks, dtypes, (draw.seed(), draw.seed())))

    def expected():
        left, right = (fp8.dequantized(*x, block) for x, block in zip(sides, blocks, strict=True))
        return [(by_groups(left, right.mT, *sizes) if sizes else left @ right.T).astype(result)]

    op = gm.scaled_ragged_dot if sizes else gm.scaled_matmul
    (a, a_scales), (b, b_scales) = sides
    product = functools.partial(
        op, preferred_element_type=result, config=config, **fp8.block_shapes(blocks)
    )
    return Case(f"{blocks}, {config}", product, (a, b, a_scales, b_scales, *sizes), expected)


def quantize(draw):
    """The input is fp8 values times powers of two, and each block reaches the largest value."""
    block, dtype = draw.pick(fp8.TENSOR, fp8.ROW, fp8.STRIP, fp8.TILE), draw.pick(BF16, F16, F32)
    narrow, is_transposed = draw.pick(fp8.E4M3, fp8.E5M2), draw.pick(False, True)
    shape = draw.row(700), draw.row(900)
    values, scales = fp8.operand(shape, block, narrow, draw.seed())
    values[:, ::128] = jax.numpy.finfo(narrow).max
    x = fp8.dequantized(values, scales / 8, block).astype(dtype)
    return Case(
        f"{block}, {'transposed' if is_transposed else 'as stored'}",
        lambda x: gm.quantize(x.T if is_transposed else x, block, narrow),
        (x.T.copy() if is_transposed else x,),
        lambda: [values, fp8.scales_of(x, block, narrow)],
    )


KINDS = [Kind(scaled_matmul, share=3, rank=9), Kind(quantize, share=2, rank=11)]
