"""Has `checkify`, `jax_debug_nans` and `jax_debug_infs` report for our ops what they do for JAX's.

The ops still give their own results.
"""

from typing import Any

import jax

from jax_gpumem import _jax_private
from jax_gpumem._core.op import Op
from jax_gpumem._host_call import recovering_kernel_errors


def is_debugging_values() -> bool:
    return jax.config.jax_debug_nans or jax.config.jax_debug_infs


def register(op: Op) -> None:
    if op.checked_steps:
        _jax_private.check_steps_of(op.primitive, op.checked_steps)
    elif op.checked_like:
        _jax_private.check_result_like(op.primitive, op.checked_like)


def run_eagerly(op: Op, /, *operands: Any, **params: Any) -> Any:
    """JAX looks at the result of each eager op. It runs a `jit` eagerly to find one at fault."""
    if op.checked_steps and is_debugging_values():
        op.checked_steps(*operands, **params)
    try:
        if not params["request"].interpret:
            return op.run_eagerly(*operands, **params)
        with recovering_kernel_errors():
            return jax.block_until_ready(op.run_eagerly(*operands, **params))
    except FloatingPointError as error:
        own = op.primitive.name
        raise FloatingPointError(str(error).replace(own, op.checked_like or own)) from None
