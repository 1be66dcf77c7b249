"""Runs a kernel in Pallas's GPU interpreter, and makes a race an error.

The interpreter has ordered effects, which `remat` and several devices refuse, and state that is
global. So it runs as a program of its own, one at a time, behind a callback that has no effects.

Each of its threads waits for a barrier inside a callback, and XLA may run that on its own pool. So
it gets a pool that has a thread for each of them: JAX's has only one for each core.
"""

import concurrent.futures
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_gpumem import _jax_private

_ONE_AT_A_TIME = threading.Lock()
# A cluster of 8 CTAs, each with 8 warpgroups, is the most that can wait at once.
_THREADS = 64


def interpret(kernel: Callable[..., Any], *operands: Any) -> Any:
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype), operands)
    # Traced now, while the kernel's closure holds what its caller meant.
    traced = _in_new_thread(_trace, kernel, types)
    run = functools.partial(_in_new_thread, _run, traced)
    results = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), traced.out_info)
    return jax.pure_callback(run, results, *operands, vmap_method="sequential")


def _in_new_thread(function: Callable[..., Any], *args: Any) -> Any:
    """The interpreter's own threads would not share this one's mesh or `enable_x64`."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def _trace(kernel: Callable[..., Any], types: tuple[Any, ...]) -> jax.stages.Traced:
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        return jax.jit(lambda *operands: kernel(*operands)).trace(*types)


def _run(traced: jax.stages.Traced, *operands: Any) -> Any:
    interpreter, device = (
        _jax_private.gpu_interpreter(),
        _jax_private.cpu_with_own_threads(_THREADS),
    )
    with _ONE_AT_A_TIME, _jax_private.interpreter_threads_on(device):
        try:
            program = traced.lower().compile()
            results = jax.tree.map(np.asarray, program(*jax.tree.map(np.asarray, operands)))
            # JAX 0.11 only prints what it finds.
            if interpreter.get_races().races_found:
                raise RuntimeError("The kernel has a data race; its accesses are printed above.")
            return results
        finally:
            interpreter.reset_gpu_interpret_mode_state()
