import functools
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_gpumem._core.arguments import check_array
from jax_gpumem._core.request import Request
from jax_gpumem._ops.movement import indexed
from jax_gpumem._ops.movement.indexing import BITWISE, Indexing, ReduceOp
from jax_gpumem._ops.movement.indices import integers
from jax_gpumem._options import Implementation


def scatter_reduce(
    operand: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    op: ReduceOp,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`operand.at[indices].<op>(updates)`, on rows. For `implementation`, see `matmul`.

    Negative indices count from the end, and those out of range are dropped. 16-bit floats
    accumulate in float32. Sums of wider floats can differ in their last bits from run to run.

    Args:
      updates: broadcasts to `indices.shape + operand.shape[1:]`.
      op: `"add"`, `"min"` or `"max"`; for integers and booleans also `"and"`, `"or"` or `"xor"`.
    """
    if op not in get_args(ReduceOp):
        raise ValueError(f"scatter_reduce's op must be one of {get_args(ReduceOp)}; got {op!r}")
    request = Request.of("scatter_reduce", implementation)
    for name, value in {"operand": operand, "indices": indices, "updates": updates}.items():
        check_array("scatter_reduce", name, value)
    if type(updates) is int and jnp.issubdtype(getattr(operand, "dtype", int), jnp.unsignedinteger):
        updates = np.array(updates, jnp.result_type(operand))  # jit would read it as signed.
    return _scatter_reduce(request, op, operand, indices, updates)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=jax.Inline.JAX_EARLY)
def _scatter_reduce(
    request: Request, op: ReduceOp, operand: jax.Array, indices: jax.Array, updates: jax.Array
) -> jax.Array:
    operand, updates = jnp.asarray(operand), jnp.asarray(updates)
    indices = integers("scatter_reduce", "indices", indices)
    if operand.ndim == 0:
        raise ValueError("scatter_reduce needs an operand with rows; got a scalar")
    shape = indices.shape + operand.shape[1:]
    pairs = zip(reversed(updates.shape), reversed(shape), strict=False)
    if updates.ndim > len(shape) or any(given not in (1, size) for given, size in pairs):
        raise ValueError(
            f"scatter_reduce's updates must broadcast to indices.shape + operand.shape[1:], which"
            f" is {shape}; got {updates.shape}"
        )
    dtype = jnp.result_type(operand, updates)
    if op in BITWISE and not jnp.isdtype(dtype, ("bool", "integral")):
        raise TypeError(f'scatter_reduce with op="{op}" needs integers or booleans; got {dtype}')
    method = "max" if op in BITWISE else op
    jax.eval_shape(lambda x, i, u: getattr(x.at[i], method)(u), operand, indices, updates)

    rows = jnp.broadcast_to(updates.astype(dtype), shape)
    scatter = functools.partial(
        indexed.scatter, indexing=Indexing(0, from_end=True), op=op, request=request
    )
    if dtype == operand.dtype:  # A conversion would drop a weak type.
        return scatter(operand, indices, rows)
    return scatter(operand.astype(dtype), indices, rows).astype(operand.dtype)
