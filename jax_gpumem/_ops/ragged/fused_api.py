from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gpumem._core.shardings import varying_alike
from jax_gpumem._fusion.api import accumulator_dtype, check_callable, fuse_tree, gate_and_up
from jax_gpumem._fusion.primitive import Products
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.op import gemm_request
from jax_gpumem._ops.ragged.api import prepare
from jax_gpumem._options import Implementation


def fused_ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    epilogue: Callable[..., Any],
    *operands: Any,
    lhs_indices: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: Implementation | None = None,
    config: GemmConfig | None = None,
) -> Any:
    """`epilogue(ragged_dot(lhs, rhs, group_sizes), *operands)`, on the float32 product.

    The epilogue and its operands are as in `fused_matmul`, and `lhs_indices` as in `ragged_dot`.
    Rows that are in no group get the epilogue of a zero product.
    """
    check_callable("epilogue", epilogue)
    request = gemm_request("fused_ragged_dot", implementation, config)
    numerics = {"precision": precision, "preferred_element_type": preferred_element_type}
    call, dtype = prepare(request, lhs, rhs, group_sizes, lhs_indices, **numerics)
    return fuse_tree(_widened(call, dtype), lambda sums: epilogue(sums, *operands), dtype)


def gated_ragged_dot(
    x: ArrayLike,
    w_gate: ArrayLike,
    w_up: ArrayLike,
    group_sizes: ArrayLike,
    *,
    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu,
    lhs_indices: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: Implementation | None = None,
    config: GemmConfig | None = None,
) -> jax.Array:
    """`gated_matmul`, with each group of rows on its own weights.

    `activation` may close over arrays, such as a router's weight for each row. The rest is as in
    `fused_ragged_dot`.
    """
    check_callable("activation", activation)
    request = gemm_request("gated_ragged_dot", implementation, config)
    numerics = {"precision": precision, "preferred_element_type": preferred_element_type}
    w_gate, w_up = gate_and_up(w_gate, w_up)
    call, dtype = prepare(request, x, w_gate, group_sizes, lhs_indices, **numerics)
    return fuse_tree(_widened(call, dtype, w_up), lambda gate, up: activation(gate) * up, dtype)


def _widened(call: Products, dtype: DTypeLike, *more_rhs: jax.Array) -> Products:
    lhs, *rest = varying_alike(call.lhs, *call.rhs, *more_rhs, *call.routing)
    count = 1 + len(more_rhs)
    wide = {"preferred_element_type": accumulator_dtype(dtype, call.lhs, *call.rhs)}
    return Products(call.op, lhs, rest[:count], call.params | wide, rest[count:])
