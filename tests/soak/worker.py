"""A process that runs the cases whose numbers it is sent."""

import ctypes
import signal

import jax
import numpy as np
import pytest

from jax_gpumem._cuda import compiler, launcher, resources
from jax_gpumem._cuda.launch import Launch, Pointer, uint32
from tests.helpers import spec
from tests.soak import cases
from tests.soak.guards import POISON, Guards, register_wrapper

_FLIP = 'extern "C" __global__ void flip(unsigned char* out, int at) { out[at] ^= 1; }'


def _flip(at):
    """Runs a kernel that touches only the byte `at` of its result of 5."""
    cubin, one = compiler.compile_cached("flip", _FLIP, "sm_90a").cubin, (1, 1, 1)
    parameters = Pointer(0), uint32(at % 2**32)
    launch = Launch(cubin=cubin, kernel="flip", parameters=parameters, grid=one, block=one)
    return np.asarray(jax.jit(lambda: launch([], [spec(5, dtype=np.uint8)])[0])())


def check_the_guards(guards):
    """A write to the nearest byte on either side must be caught, and one to the result must not."""
    assert _flip(4).tolist() == [POISON] * 4 + [POISON ^ 1], "the result is misplaced or unpoisoned"
    for at in -1, 5:
        _flip(at)
    assert guards.faults == [
        f"flip changed 1 bytes {side} its result 0, uint8[5], from 0 bytes away"
        for side in ("before", "after")
    ], f"the guards missed a planted fault: {guards.faults}"


def guards_on_the_card(wrapper, unguarded):
    launcher.require()
    library = ctypes.CDLL(str(resources.launcher_path()))
    register_wrapper(wrapper, library.gpumem_launch_v1, launcher.stages(library), "CUDA")
    guards, patches = Guards(), pytest.MonkeyPatch()
    if "cuda" not in unguarded:
        guards.watch_cuda(patches)
        check_the_guards(guards)
    if "pallas" not in unguarded:
        guards.watch_pallas(patches)
    return guards


def serve(connection, settings, wrapper):
    """Its first message is the device's name, and the others are outcomes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops it.
    unguarded, guards = ("xla", *settings.unguarded), None
    if not settings.xla:
        assert jax.default_backend() == "gpu", "JAX has no GPU; --xla checks the cases without one"
        guards = guards_on_the_card(wrapper, unguarded)
    connection.send(jax.devices()[0].device_kind)
    while True:
        number = connection.recv()
        implementation, case = cases.drawn(settings.seed, number)
        implementation = "xla" if settings.xla else implementation
        watching = None if implementation in unguarded else guards
        connection.send(cases.run(number, implementation, case, watching))
