import pytest

from tests.helpers import ON_CUDA
from tests.simulator.in_jax import SIMULATED, implementation_for


@pytest.fixture(params=["xla", SIMULATED, ON_CUDA])
def implementation(request):
    yield from implementation_for(request.param)


@pytest.fixture(params=[SIMULATED, ON_CUDA])
def cuda(request):
    """`"cuda"`, for the tests that say nothing of XLA."""
    yield from implementation_for(request.param)
