"""A training step's `scan`, whose stacks are carried, and not cleared first."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_gpumem as gm
from jax_gpumem._accelerate import stacked_results
from tests.accelerate.checks import compare, equations, gradient, normal
from tests.helpers import BF16, F32, needs_cuda_tools, spec
from tests.test_compiled_programs import compiled

X, STACK = normal(8, 16, dtype=BF16), normal(3, 16, 16)


@pytest.fixture
def any_size(monkeypatch, takes_all):
    monkeypatch.setattr(stacked_results, "_LEAST_BYTES", 0)
    with gm.options(arch="sm_90a"):
        yield


def layers(**keywords):
    def layer(x, w):
        return jnp.tanh(x @ w.astype(x.dtype)), (x.sum(), jnp.argmax(x))

    return lambda x, stack: lax.scan(jax.checkpoint(layer), x, stack, **keywords)


def trained(model):
    def step(x, stack):
        loss, (_, slope) = gradient(model)(x, stack)
        return loss, stack - slope

    return step


def uncleared(fn, *args, **keywords):
    """The dtype of each stack of weights' gradients that is not initialised."""
    jaxpr = jax.jit(gm.accelerate(fn, **keywords)).trace(*args).jaxpr
    made = (x.outvars[0].aval for x in equations(jaxpr) if x.primitive.name == "empty")
    return [x.dtype for x in made if x.shape == STACK.shape]


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_gradient_stays_in_16_bits_until_the_optimiser_reads_it(reverse):
    step = trained(layers(reverse=reverse))
    assert uncleared(step, X, STACK) == [BF16]
    compare(step, X, STACK, tolerance=0.02)


@pytest.mark.usefixtures("any_size")
def test_a_gradient_that_is_returned_is_stored_once():
    assert uncleared(gradient(layers()), X, STACK) == [F32]


@pytest.mark.slow
@pytest.mark.usefixtures("any_size")
def test_the_step_can_be_batched_and_differentiated_again():
    step, x = trained(layers()), X.astype(F32)
    assert uncleared(step, x, STACK) == [F32]
    compare(step, x, STACK, under=gradient, tolerance=1e-4)
    compare(step, np.stack([x, -x]), STACK, under=lambda f: jax.vmap(f, (0, None)))


@pytest.mark.usefixtures("any_size")
def test_what_is_left_alone():
    assert not uncleared(trained(layers(unroll=2)), X, STACK)
    assert not uncleared(trained(layers()), X, STACK, skip="scan_carry")
    with jax.debug_nans(True):
        assert not uncleared(trained(layers()), X, STACK)


@pytest.mark.slow
@needs_cuda_tools
def test_it_saves_half_of_the_gradient_s_memory():
    x, stack = spec(512, 2048), spec(16, 2048, 2048, dtype=F32)

    def temporary_bytes(**keywords):
        with gm.options(implementation="cuda", arch="sm_90a"):
            step = gm.accelerate(trained(layers()), **keywords)
            program = compiled(step, x, stack, donate_argnums=1)
        return program.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(skip="scan_carry") - temporary_bytes() > 1.5 * stack.size
