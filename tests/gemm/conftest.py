import pytest

import jax_gpumem as gm
from tests.simulator.in_jax import only_without_a_gpu


@pytest.fixture(
    params=[
        pytest.param("simulated", marks=only_without_a_gpu),
        pytest.param("on the card", marks=pytest.mark.gpu),
    ]
)
def place(request):
    """Where the CUDA kernels run. The test names them through the options."""
    with gm.options(implementation="cuda", interpret=request.param == "simulated"):
        yield request.param
