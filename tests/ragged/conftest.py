import pytest

import jax_gpumem as gm
from tests.gemm.conftest import place  # noqa: F401 (a fixture)
from tests.helpers import ON_CUDA, ON_PALLAS


@pytest.fixture(params=["xla", ON_CUDA, ON_PALLAS])
def named(request):
    with gm.options(implementation=request.param):
        yield
