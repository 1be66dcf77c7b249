"""Calls a function of NumPy arrays from a compiled program.

Unlike `jax.pure_callback`, it makes no JAX arrays, and so never waits for another of XLA's threads.
It also works under any mesh, and does not log an exception before it passes it on.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_gpumem import _jax_private
from jax_gpumem._errors import KernelError

_MARK = "\nKernelError: "
_WORD = np.dtype(np.uint32)

_call_p = Primitive("gpumem_host_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *_, function, results: results)


def _lower(ctx: Any, *values: Any, function: Any, results: Any) -> Any:
    return mlir.emit_python_callback(
        ctx,
        function,
        None,
        values,
        ctx.avals_in,
        results,
        has_side_effect=False,
        returns_token=False,
    )[0]


mlir.register_lowering(_call_p, _lower, cacheable=False)


def call_on_host(
    function: Callable[..., Sequence[np.ndarray]],
    results: Sequence[jax.ShapeDtypeStruct],
    operands: Sequence[jax.Array],
) -> list[jax.Array]:
    """For lowering rules. Like any custom call, it runs on every device, on whole arrays."""
    passed = tuple(map(_as_passed, results))

    def call(*arrays: np.ndarray) -> list[np.ndarray]:
        outputs = zip(function(*arrays), passed, strict=True)
        return [x.ravel().view(like.dtype).reshape(like.shape) for x, like in outputs]

    return list(map(_restored, _call_p.bind(*operands, function=call, results=passed), results))


def _as_passed(result: jax.ShapeDtypeStruct) -> ShapedArray:
    """XLA's thread knows nothing of `enable_x64`, and so would narrow a 64-bit result."""
    if result.dtype == np.complex128:
        return ShapedArray((*result.shape, 2, 2), _WORD)
    if result.dtype in (np.float64, np.int64, np.uint64):
        return ShapedArray((*result.shape, 2), _WORD)
    return ShapedArray(result.shape, result.dtype)


def _restored(passed: jax.Array, result: jax.ShapeDtypeStruct) -> jax.Array:
    if result.dtype == np.complex128:
        parts = lax.bitcast_convert_type(passed, np.float64)
        return lax.complex(parts[..., 0], parts[..., 1])
    return (
        passed if passed.dtype == result.dtype else lax.bitcast_convert_type(passed, result.dtype)
    )


@contextlib.contextmanager
def recovering_kernel_errors() -> Iterator[None]:
    """XLA passes on only the text of a callback's exception, inside an error of its own."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        _, found, message = str(error).partition(_MARK)
        if not found:
            raise
        _jax_private.forget_effects_that_failed_with(_MARK + message.partition("\n")[0])
        # On a GPU, XLA appends the name of the program.
        message = re.sub(r" \[executable_name='[^']*'\]", "", message)
        raise KernelError(message.rstrip()).with_traceback(error.__traceback__) from None
