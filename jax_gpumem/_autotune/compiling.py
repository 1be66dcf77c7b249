"""Compiles candidates side by side. NVRTC and XLA both release the interpreter's lock."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from jax_gpumem._options import current_options, replace_options

_MAX_THREADS = 16


@contextlib.contextmanager
def in_parallel[C, P](
    compile_: Callable[[C], P], candidates: Iterable[C]
) -> Iterator[list[Future[P]]]:
    """Those that have not started by the end of the block are cancelled."""
    options, has_x64 = current_options(), jax.config.jax_enable_x64

    def as_on_this_thread(candidate: C) -> P:
        with replace_options(options), jax.enable_x64(has_x64):
            return compile_(candidate)

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
    try:
        yield [pool.submit(as_on_this_thread, x) for x in candidates]
    finally:
        pool.shutdown(cancel_futures=True)
