import jax
import pytest

import jax_gpumem as gm
from tests.gemm.conftest import place  # noqa: F401 (a fixture)
from tests.sharding.stand_in import stand_in_for_kernels


@pytest.fixture(autouse=True)
def _on_the_cpu_unless_it_runs_kernels(request):
    """A GPU would multiply float32 as TF32, and is slower to compile for."""
    if "place" in request.fixturenames or request.node.get_closest_marker("gpu"):
        yield
    else:
        with jax.default_device(jax.devices("cpu")[0]):
            yield


@pytest.fixture
def takes_all(monkeypatch):
    """Every op that a kernel can run is rewritten and planned, however small. XLA then runs it."""
    launched = stand_in_for_kernels(monkeypatch)
    with gm.options(implementation="cuda"):
        yield launched
