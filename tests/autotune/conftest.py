import pytest

from jax_gpumem._gemm import tunings


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    """Each test has its own tuning files, so that no other test meets its winners."""
    monkeypatch.setenv("JAX_GPUMEM_TUNING_DIR", str(tmp_path / "my tunings"))
    monkeypatch.setattr(tunings, "_unsaved", {})
    (tmp_path / "my tunings").mkdir()
    return tmp_path / "my tunings"
