from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.op import gemm_request
from jax_gpumem._ops.dense.reroute import call_rerouted
from jax_gpumem._options import Implementation


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    reduction_order: Any = None,
    implementation: Implementation | None = None,
    config: GemmConfig | None = None,
) -> jax.Array:
    """`jax.lax.dot_general`, with its arguments, dtype rules and errors.

    `implementation` and `config` are as in `matmul`.
    """
    return call_rerouted(
        gemm_request("dot_general", implementation, config),
        lax.dot_general,
        lhs,
        rhs,
        dimension_numbers=dimension_numbers,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
        reduction_order=reduction_order,
    )
