from tests.library.run.conftest import check, launch  # noqa: F401 (fixtures)
