import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._options import Implementation
from jax_gpumem._ragged import Form, as_int32
from jax_gpumem._rules import ragged
from jax_gpumem._rules.request import Request

# None would be resolved again, against a later `jax.default_matmul_precision`.
_DEFAULT_PRECISION = (lax.Precision.DEFAULT, lax.Precision.DEFAULT)


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: jax.Array | None = None,
    out_sharding: Any = None,
    *,
    reduction_order: Any = None,
    implementation: Implementation | None = None,
    config: GemmConfig | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot`, with its arguments, dtype rules and errors.

    A negative size counts as 0, groups are cut at the last row, and rows that are in no group give
    zeros. `implementation` and `config` are as in `matmul`.
    """
    return _general(
        Request.of("ragged_dot", implementation, config),
        (lhs, rhs, group_sizes),
        Form.ROWS.dimension_numbers,
        {"precision": precision, "preferred_element_type": preferred_element_type},
        group_offset=group_offset,
        out_sharding=out_sharding,
        reduction_order=reduction_order,
    )


def ragged_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: jax.Array | None = None,
    out_sharding: Any = None,
    *,
    reduction_order: Any = None,
    implementation: Implementation | None = None,
    config: GemmConfig | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot_general`, with its arguments, dtype rules and errors.

    The kernel takes products of matrices, with no batch axes. The rest is as in `ragged_dot`.
    """
    return _general(
        Request.of("ragged_dot_general", implementation, config),
        (lhs, rhs, group_sizes),
        ragged_dot_dimension_numbers,
        {"precision": precision, "preferred_element_type": preferred_element_type},
        group_offset=group_offset,
        out_sharding=out_sharding,
        reduction_order=reduction_order,
    )


def _general(
    request: Request,
    operands: tuple[ArrayLike, ...],
    numbers: lax.RaggedDotDimensionNumbers,
    numerics: dict[str, Any],
    **xla_only: Any,
) -> jax.Array:
    xla_only = {name: value for name, value in xla_only.items() if value is not None}
    jax_s_own: Callable[..., jax.Array] = functools.partial(
        lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers, **numerics, **xla_only
    )
    # Tracing it raises JAX's errors, and resolves the precision.
    resolved = jax.make_jaxpr(jax_s_own)(*operands).eqns[-1].params
    lhs, rhs, sizes = map(jnp.asarray, operands)
    try:
        if xla_only:
            raise Obstacle(f"only XLA implements {', '.join(xla_only)}")
        form, lhs, rhs = _in_a_form(lhs, rhs, sizes, numbers)
    except Obstacle as obstacle:
        request.allow_fallback(obstacle)
        return jax_s_own(lhs, rhs, sizes)
    dtype = resolved["preferred_element_type"]
    return ragged.ragged_dot(
        *(lhs, rhs, as_int32(sizes)),
        form=form,
        request=request,
        precision=resolved["precision"] or _DEFAULT_PRECISION,
        preferred_element_type=None if dtype is None else jnp.dtype(dtype),
    )


def _in_a_form(
    lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, numbers: lax.RaggedDotDimensionNumbers
) -> tuple[Form, jax.Array, jax.Array]:
    (contracted, rhs_contracted), (batch, _) = numbers.dot_dimension_numbers
    (ragged_axis,), group_axes = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    ranks = lhs.ndim, rhs.ndim - len(group_axes), sizes.ndim, len(contracted), len(batch)
    if ranks != (2, 2, 1, 1, 0):
        raise Obstacle("the kernel takes matrices, with one contracted axis and no batch axes")
    lhs = jnp.moveaxis(lhs, ragged_axis, 0)
    if not group_axes:
        return Form.DEPTH, lhs, jnp.moveaxis(rhs, rhs_contracted[0], 0)
    is_last = rhs_contracted[0] == max({0, 1, 2} - {*group_axes})
    form = Form.ROWS_BY_TRANSPOSE if is_last else Form.ROWS
    return form, lhs, jnp.moveaxis(rhs, group_axes[0], 0)
