"""Instances of the dense GEMMs."""

import typing

import jax
import jax.numpy as jnp

from jax_gpumem import GemmConfig
from jax_gpumem._card import HOPPER, Card
from jax_gpumem._core.contraction import Contraction
from jax_gpumem._epilogue.extraction import extract
from jax_gpumem._epilogue.reductions import Kind, Reduction
from jax_gpumem._gemm.arrangement import Arrangement, arrange
from jax_gpumem._gemm.cuda import plan
from jax_gpumem._gemm.cuda.finish_parts import FinishParts
from jax_gpumem._gemm.cuda.siblings import SiblingGemm
from jax_gpumem._gemm.fusion import Fusion, operand_stack
from jax_gpumem._gemm.partials import TileReduction
from jax_gpumem._ops.dense.rotary.cuda import RotaryGemm, RotateKernel
from jax_gpumem._ops.dense.rotary.rotation import Rotation
from jax_gpumem._rewriting.head_formula import HeadFormula, expression_of_pair

# Each GEMM, and each of its schedules.
_KERNELS = (
    ("sm_90a", GemmConfig()),
    ("sm_90a", GemmConfig(tile_n=128, ping_pong=True)),
    ("sm_90a", GemmConfig(stream_k=2)),
    ("sm_90a", GemmConfig(tile_m=136, tile_n=128, cluster_n=2)),
    ("sm_90a", GemmConfig(tile_m=16, cluster_k=2)),
    ("sm_90a", GemmConfig(cluster_m=1, mma_sync=True)),
    ("sm_100a", GemmConfig()),
    ("sm_100a", GemmConfig(tile_m=16, tile_n=128, cluster_m=1, cluster_k=2)),
)
_TEMPLATES = """
namespace gpumem::kernels {
template struct SumParts<BFloat16, 4, 128>;
}
template class gpumem::CopierChunkStore<gpumem::Dtype::BF16, 2>;
"""


def _reducing(problem: Arrangement) -> Fusion:
    """Each kind of reduction, along rows and columns in turn."""
    kinds = typing.get_args(Kind)
    reductions = [
        TileReduction(Reduction(x, (1 + i % 2,)), i % 2 == 1) for i, x in enumerate(kinds)
    ]
    jaxpr = jax.make_jaxpr(lambda y, index: [y] * (1 + len(kinds)) + [index])(0.0, 0)
    expression = extract(jaxpr, 1).expression.with_results_as_floats()
    index = operand_stack(problem, (3,), jnp.dtype(jnp.int32))
    return Fusion(expression, (index,), tuple(reductions))


def _rotary(card: Card) -> list[str]:
    dtype, sizes = jnp.dtype(jnp.bfloat16), dict.fromkeys(range(3), 256)
    problem = arrange(Contraction((0, 1), (1, 2), (0, 2)), sizes, dtype, dtype)
    dtypes = dtype, dtype, dtype, jnp.dtype(jnp.float32)
    scaled = expression_of_pair(lambda pair, rest: [x * rest[0] * rest[1] for x in pair], dtypes)
    terms = expression_of_pair(lambda pair, rest: [pair[0].astype(dtypes[-1])], dtypes)
    formula = HeadFormula(scaled, dtypes[:3], 64, is_interleaved=False, vectors=1, terms=terms)
    rotation = Rotation(formula, (range(256),), (range(256),), kept="written")
    config = GemmConfig(tile_n=128, stages=4, ping_pong=True)
    tables = [jax.ShapeDtypeStruct((rows, 32), dtype) for rows in (256, 1)]
    return [
        RotaryGemm(problem, config, card, rotation=rotation, tables=tables).source(),
        *(
            RotateKernel(x, 256, tables, card).entry_point().source()
            for x in (rotation, rotation.gradient([1]))
        ),
    ]


def sources(card: Card) -> list[str]:
    batched, dtype = Contraction((0, 1, 2), (0, 2, 3), (0, 1, 3)), jnp.dtype(jnp.bfloat16)
    problem = arrange(batched, dict.fromkeys(range(4), 256), dtype, dtype)

    def fusion(products: int) -> Fusion:
        jaxpr = jax.make_jaxpr(lambda *xs: sum(xs))(*jnp.zeros(products), *jnp.zeros(2, dtype))
        operands = problem.c, operand_stack(problem, (3,), dtype)
        return Fusion(extract(jaxpr, products).expression, operands)

    gemms = [plan(problem, config, card) for arch, config in _KERNELS if arch == card.arch]
    gemms.append(plan(problem, GemmConfig(stages=3), card, fusion(2)))
    gemms.append(FinishParts.after(plan(problem, GemmConfig(), card, fusion(1))))
    if card.compute_capability == HOPPER:
        gemms.append(plan(problem, GemmConfig(tile_n=96), card, _reducing(problem)))
        thin = arrange(Contraction((0, 1), (1, 2), (0, 2)), {0: 8, 1: 256, 2: 256}, dtype, dtype)
        swapped = GemmConfig(tile_m=16, tile_n=128, cluster_m=1, stages=4)
        gemms.append(plan(problem, swapped, card, fusion(2)))
        gemms.append(SiblingGemm(thin, swapped, card, others=(thin,)))
        odd = arrange(Contraction((0, 1), (1, 2), (0, 2)), {0: 8, 1: 256, 2: 257}, dtype, dtype)
        gemms.append(plan(odd, None, card))
    rotary = _rotary(card) if card.compute_capability == HOPPER else []
    return [*(x.source() for x in gemms), *rotary, _TEMPLATES]
