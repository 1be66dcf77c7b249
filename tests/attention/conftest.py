import jax
import pytest

from jax_gpumem._ops.attention import reference
from tests.helpers import ON_CUDA
from tests.simulator.in_jax import implementation_for


@pytest.fixture(params=["xla", ON_CUDA])
def implementation(request):
    yield from implementation_for(request.param)


@pytest.fixture
def small_chunks(monkeypatch):
    """The reference takes 16 queries at a time."""
    monkeypatch.setattr(reference, "CHUNK_SCORES", 1)


@pytest.fixture
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield
