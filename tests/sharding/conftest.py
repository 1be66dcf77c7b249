import pytest

from tests.sharding.stand_in import stand_in_for_kernels


@pytest.fixture
def launched(monkeypatch):
    return stand_in_for_kernels(monkeypatch)
