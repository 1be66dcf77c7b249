"""Lets a rewriter see a function before `grad` and its kin differentiate it.

JAX has no hook for that, so the first use wraps one of its private functions. The wrapper acts only
while `trace_with_stage` runs, and only on that thread.
"""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import jax
from jax.extend import core

from jax_gpumem import _jax_private
from jax_gpumem._accelerate.tracing import Thunk


class Stage(Protocol):
    """It must be hashable, since it is part of `jit`'s cache key."""

    def call(self, function: Callable[..., Any], /, *args: Any) -> Any: ...


class _Failures(threading.local):
    """How often a differentiation has raised under a stage, on this thread."""

    count = 0


_TRACER_ERRORS = jax.errors.JAXTypeError, jax.errors.JAXIndexError
_stage = jax.make_user_context(None)
_failures = _Failures()
# It outlives each call, because an inner `jit` caches a function together with what that leaked.
_finished_traces: weakref.WeakSet[Any] = weakref.WeakSet()
_installing = threading.Lock()


def trace_with_stage(stage: Stage, thunk: Thunk) -> Any:
    """The thunk's jaxpr, in which each function that it differentiates went through `stage.call`.

    Some functions work under `grad` but not under `grad(jit(...))`, such as one that hands a value
    out in a list, or a `custom_vjp` that has only its rules. The thunk is then traced again,
    without the stage.
    """
    with _installing:
        works = _install()
    if works:
        failures = _failures.count
        try:
            with _stage(stage):
                jaxpr = jax.make_jaxpr(thunk)()
            if not any(map(_has_leaked, jaxpr.consts)):
                return jaxpr
        except Exception as error:
            # If the fault is not the stage's after all, the second trace raises it again.
            if _failures.count == failures and not isinstance(error, _TRACER_ERRORS):
                raise
    with _stage(None):
        return jax.make_jaxpr(thunk)()


def _has_leaked(constant: Any) -> bool:
    is_traced = isinstance(constant, jax.core.Tracer)
    return is_traced and _jax_private.trace_of(constant) in _finished_traces


def _linearize(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (stage := _stage.value) is None:
        return original(*args, **kwargs)
    function, *others = args

    @functools.wraps(function, updated=())
    def staged(*primals: Any) -> Any:
        with core.take_current_trace() as trace:
            pass
        with _stage(stage):
            results = function(*primals)
        _finished_traces.add(trace)
        return results

    # Our own ops' rules differentiate too, and are not to be rewritten.
    try:
        with _stage(None):
            return original(functools.partial(stage.call, staged), *others, **kwargs)
    except Exception:
        _failures.count += 1
        raise


class _Canary:
    """A stage that changes nothing."""

    def call(self, function: Callable[..., Any], /, *args: Any) -> Any:
        jaxpr = jax.make_jaxpr(lambda: function(*args))()
        return core.jaxpr_as_fun(jaxpr)()[0]


@functools.cache
def _install() -> bool:
    """Whether the wrapper works. A later JAX might keep the function, and no longer call it."""
    if not _jax_private.wrap_linearize(_linearize):
        return False
    traces = []

    def loss(x: jax.Array) -> jax.Array:
        traces.append(_jax_private.trace_of(y := x * x))
        return y

    try:
        with _stage(_Canary()), jax.check_tracer_leaks(False):
            jax.eval_shape(jax.grad(loss), 1.0)
        fault = None if traces[0] in _finished_traces else "grad has changed"
    except Exception as error:
        fault = f"grad has changed ({error!r})"
    if fault:
        warnings.warn(
            f"In JAX {jax.__version__}, {fault}, so {_jax_private.NO_EARLY_STAGE}. Upgrade"
            " jax_gpumem, or install an earlier JAX.",
            stacklevel=2,
        )
    return not fault
