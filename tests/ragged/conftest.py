import dataclasses

import pytest

import jax_gpumem as gm
from jax_gpumem._ops.ragged import op
from tests.gemm.conftest import place  # noqa: F401 (a fixture)
from tests.helpers import ON_CUDA, ON_PALLAS


@pytest.fixture(params=["xla", ON_CUDA, ON_PALLAS])
def named(request):
    with gm.options(implementation=request.param):
        yield


@pytest.fixture
def kernels(place, monkeypatch):  # noqa: F811
    """Like `place`. The simulator runs only GEMMs, so there XLA adds the rows of a segment."""
    if place == "simulated":
        on_xla = lambda request: dataclasses.replace(request, implementation="xla")  # noqa: E731
        monkeypatch.setattr(op, "request_for_sums", on_xla)
