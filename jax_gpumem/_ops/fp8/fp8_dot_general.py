import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gpumem._core.arguments import array_like
from jax_gpumem._core.auto_axes import in_auto_axes
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.op import gemm_request
from jax_gpumem._ops.fp8.scaling import BLOCK
from jax_gpumem._ops.fp8.training import fp8_dot
from jax_gpumem._options import Implementation


def fp8_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    implementation: Implementation | None = None,
    config: GemmConfig | None = None,
) -> jax.Array:
    """`jax.lax.dot_general` on operands that are rounded to e4m3, and so are its gradients.

    It fits flax's `dot_general=`. `lhs` gets a scale for each 1 x 128 block, and `rhs`, which is
    taken to be the weight, one for each 128 x 128. Derivatives treat the rounding as the identity.
    `precision` has no effect.
    """
    request = gemm_request("fp8_dot_general", implementation, config)
    lhs, rhs = array_like(request.op, "lhs", lhs), array_like(request.op, "rhs", rhs)
    try:
        (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
    except (TypeError, ValueError):
        raise TypeError(
            "fp8_dot_general needs two pairs for dimension_numbers, the contracted axes and the"
            f" batch axes; got {dimension_numbers!r}"
        ) from None
    keywords = {
        "precision": precision,
        "preferred_element_type": preferred_element_type,
        "out_sharding": out_sharding,
    }
    # Tracing JAX's own function raises its errors.
    jax_s_own = functools.partial(lax.dot_general, dimension_numbers=dimension_numbers, **keywords)
    (out,) = jax.make_jaxpr(jax_s_own)(lhs, rhs).out_avals
    for name, dtype in {"lhs": lhs.dtype, "rhs": rhs.dtype, "the result": out.dtype}.items():
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"fp8_dot_general takes and gives floats; {name} is {dtype}")

    def product(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        a, b = _matrices(lhs, lhs_batch, lhs_summed), _matrices(rhs, rhs_batch, rhs_summed).mT
        return fp8_dot(a, b, dtype=out.dtype, rhs_columns=BLOCK, request=request).reshape(out.shape)

    if not out.sharding.mesh.explicit_axes:
        return product(lhs, rhs)
    return in_auto_axes(product, out.sharding, lhs, rhs)  # It merges axes, and cuts blocks.


def _matrices(x: jax.Array, batch: Sequence[int], summed: Sequence[int]) -> jax.Array:
    """[..., rows, K]. If K comes first, it ends in a transposition that `quantize` sees through."""
    free = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
    is_k_first = bool(free and summed) and max(summed) < max(free)
    first, second = (summed, free) if is_k_first else (free, summed)
    sizes = [math.prod(x.shape[i] for i in axes) for axes in (*([i] for i in batch), first, second)]
    x = x.transpose(*batch, *first, *second).reshape(sizes)
    return x.mT if is_k_first else x
