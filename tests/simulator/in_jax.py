"""Makes the ops run their CUDA kernels on the CPU, in the simulator or the emulator."""

import collections
import contextlib
import functools
import hashlib
import sys

import jax
import numpy as np
import pytest

from jax_gpumem._card import HOPPER, Card
from jax_gpumem._core import define
from jax_gpumem._core.target import Target, target_of
from jax_gpumem._cuda import compiler, launcher
from jax_gpumem._cuda.buffer_kernel import BufferKernel
from jax_gpumem._cuda.launch import Launch
from tests.movement.emulator import emulator
from tests.simulator import simulate

HAS_NO_GPU = jax.default_backend() == "cpu"
only_without_a_gpu = pytest.mark.skipif(
    sys.platform != "linux" or not HAS_NO_GPU,
    reason="the simulator is for Linux machines with no GPU",
)
SIMULATED = pytest.param("simulated", marks=only_without_a_gpu)
# It is in the keys of JAX's caches, so they cannot serve a simulated program to another test.
_simulating = jax.make_user_context(default_value=False)
_simulated = {}
runs = collections.Counter()
"""How often each kernel has been launched under `simulated_hopper`."""


def pretend_to_have(monkeypatch, card):
    """Lowering then chooses for `card`, on the CPU. JAX's caches do not know, so jit afresh."""

    def on_the_card(ctx, on_cuda, requested):
        return Target("cuda", requested or card, target_of(ctx, True, card).partitioned)

    monkeypatch.setattr(define, "target_of", on_the_card)


def simulate_launches(monkeypatch, card, run=simulate):
    def without_warnings(name, source, arch):
        compiled = compiler.compile_uncached(name, source, arch)
        assert compiled.log == ""
        return compiled

    def launch(self, operands, results, aliases=None):
        ptx = self.compiled.ptx
        return jax.pure_callback(lambda *xs: run(ptx, self, xs, results), results, *operands)

    pretend_to_have(monkeypatch, card)
    monkeypatch.setattr(compiler, "compile_cached", without_warnings)
    monkeypatch.setattr(Launch, "__call__", launch)


@contextlib.contextmanager
def simulated_hopper():
    """Every op can then run on "cuda": GEMMs in the simulator, and moves in the emulator."""

    def move(kernel, *inputs, out):
        count = functools.partial(runs.update, [kernel.name])
        return emulator().launch(kernel, *inputs, out=out, on_launch=count)

    with pytest.MonkeyPatch.context() as patch, _simulating(True):
        simulate_launches(patch, Card(HOPPER), _simulate_once)
        patch.setattr(BufferKernel, "__call__", move)
        yield


def _simulate_once(text, launch, operands, results):
    """The simulator is deterministic, and most transformations of an op share some launches."""
    runs.update([launch.kernel])
    arrays = [(x.shape, x.dtype, np.asarray(x).tobytes()) for x in operands]
    key = hashlib.sha256(repr((text, launch, arrays, results)).encode()).digest()
    if key not in _simulated:
        _simulated[key] = simulate(text, launch, operands, results)
    return _simulated[key]


def implementation_for(implementation):
    """The body of a fixture whose parameter is an implementation, or `SIMULATED` for "cuda"."""
    if implementation == "simulated":
        with simulated_hopper():
            yield "cuda"
    else:
        yield implementation


def kernels_in(text):
    """The launches in a lowered program, real or simulated."""
    return text.count(f"@{launcher.TARGET}(") + text.count("@xla_ffi_python_cpu_callback(")
