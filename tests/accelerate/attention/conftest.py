import pytest

import jax_gpumem as gm
from jax_gpumem._ops.attention.rewrite import binding


@pytest.fixture(autouse=True)
def _for_hopper(request):
    """Without a card, attention is left alone. On the CPU, our op then runs on XLA."""
    with gm.options(**{} if "place" in request.fixturenames else {"arch": "sm_90a"}):
        yield


@pytest.fixture
def in_float32(monkeypatch):
    """Float32 attention is rewritten too, so that rounding cannot hide a small difference."""
    monkeypatch.setattr(binding, "check_gains", lambda *_: None)
