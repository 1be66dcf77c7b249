import pytest

from jax_gpumem._ops.attention.rewrite import binding


@pytest.fixture
def in_float32(monkeypatch):
    """Float32 attention is rewritten too, so that rounding cannot hide a small difference."""
    monkeypatch.setattr(binding, "check_gains", lambda *_: None)
