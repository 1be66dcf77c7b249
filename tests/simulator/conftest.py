import pytest

import jax_gpumem as gm
from tests.library.run.conftest import check, launch  # noqa: F401 (fixtures)


@pytest.fixture
def interpreted():
    with gm.options(interpret=True):
        yield
