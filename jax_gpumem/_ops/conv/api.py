from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.op import gemm_request
from jax_gpumem._ops.conv.primitive import convolve_like
from jax_gpumem._options import Implementation


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    *,
    implementation: Implementation | None = None,
    config: GemmConfig | None = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, with its arguments, dtype rules and errors.

    The kernel reads channels-last arrays in place, and copies others. `implementation` and `config`
    are as in `matmul`, but there is no Pallas kernel.
    """
    request = gemm_request("conv_general_dilated", implementation, config)
    window = window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers
    rest = feature_group_count, batch_group_count, precision, preferred_element_type, out_sharding
    # Tracing it raises JAX's errors, and puts the arguments in canonical form.
    traced = jax.make_jaxpr(lambda x, w: lax.conv_general_dilated(x, w, *window, *rest))(lhs, rhs)
    params, shape = traced.eqns[-1].params, traced.out_avals[0].shape
    return convolve_like(params, shape, request, jnp.asarray(lhs), jnp.asarray(rhs))
