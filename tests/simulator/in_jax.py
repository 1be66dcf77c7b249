"""How the tests choose between the card and the simulator."""

import sys

import jax
import pytest

import jax_gpumem as gm
from jax_gpumem._core import define
from jax_gpumem._core.target import Target, target_of
from jax_gpumem._cuda import launch, launcher
from jax_gpumem._options import Options

HAS_NO_GPU = jax.default_backend() == "cpu"
only_without_a_gpu = pytest.mark.skipif(
    sys.platform != "linux" or not HAS_NO_GPU,
    reason="the simulator is for Linux machines with no GPU",
)
SIMULATED = pytest.param("simulated", marks=only_without_a_gpu)


def pretend_to_have(monkeypatch, card):
    """Lowering then chooses for `card`, on the CPU. JAX's caches do not know, so jit afresh."""

    def on_the_card(ctx, on_cuda, requested):
        return Target("cuda", requested or card, target_of(ctx, True, card).partitioned)

    monkeypatch.setattr(define, "target_of", on_the_card)


def simulate_launches(monkeypatch, card):
    """For code that insists on a real card, such as `autotune` and the default choice."""
    pretend_to_have(monkeypatch, card)
    monkeypatch.setattr(launch, "current_options", lambda: Options(card, interpret=True))


def implementation_for(implementation):
    """The body of a fixture whose parameter is an implementation, or `SIMULATED` for "cuda"."""
    with gm.options(interpret=implementation == "simulated"):
        yield "cuda" if implementation == "simulated" else implementation


def kernels_in(text):
    """The launches in a lowered program, real or simulated."""
    return text.count(f"@{launcher.TARGET}(") + text.count("@xla_ffi_python_cpu_callback(")
