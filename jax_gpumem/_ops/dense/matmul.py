from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.op import gemm_request
from jax_gpumem._ops.dense.reroute import call_rerouted
from jax_gpumem._options import Implementation


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    reduction_order: Any = None,
    implementation: Implementation | None = None,
    config: GemmConfig | None = None,
) -> jax.Array:
    """`jax.numpy.matmul`, with its arguments, dtype rules and errors.

    Args:
      implementation: `"cuda"`, `"pallas"` or `"xla"` runs exactly that, gradients included. None
        picks the fastest one that can run.
      config: the kernel's tiling, instead of the planner's.

    Raises:
      UnsupportedError: the named implementation cannot run this product here.
    """
    return call_rerouted(
        gemm_request("matmul", implementation, config),
        jnp.matmul,
        a,
        b,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
        reduction_order=reduction_order,
    )
